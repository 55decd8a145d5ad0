"""The GetProvenance call. It may block."""

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.v1 import provenance_pb2 as pb
from feedline_server.common.digest import copy_without_fields
from feedline_server.execution.complete_read import take_all
from feedline_server.execution.cursor import check_index
from feedline_server.execution.origins import FILE, ROW, SOURCE
from feedline_server.plan.tracing import get_provenance_items, list_sources, name_sources, trace_sources
from feedline_server.planner.rules.projection_pushdown import project
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.streaming.positions import report_corrupt_states
from feedline_server.streaming.provenance.opening import check_files, open_position
from feedline_server.streaming.sharding import ShardOptions, apply_global_batch_size


def get_provenance(dataset_manager: DatasetManager, request: pb.GetProvenanceRequest) -> pb.Provenance:
    record = dataset_manager.catalog.get_dataset(request.name)
    saved_position = request.position if request.HasField("position") else None
    epoch = request.epoch if request.HasField("epoch") else None
    with report_corrupt_states():
        plan, position, context = open_position(dataset_manager, record, saved_position, epoch, request.version)
        if request.HasField("global_batch_size"):
            plan, _ = apply_global_batch_size(plan, ShardOptions(), request.global_batch_size)
        batch_size, target = plan.batch_size or 1, copy_without_fields(position)
        check_index(position.row + (request.index + 1) * batch_size - 1)
        target.row += request.index * batch_size
        state = dataset_manager.cursor_cache.find_start(record, plan, target, position.row).position.cursor
        node = plan.row_node
        if node.is_indexed:  # Its rows do not depend on any values, so nothing is read or decoded.
            node = project(node, set(), can_omit=lambda node: True)
        check_files(node)
        stop = min(target.row + batch_size, node.length or target.row + batch_size)
        rows = take_all(trace_sources(node).open(context, position.epoch, state), np.arange(target.row, stop))
    if rows.row_count < (batch_size if plan.final_batch and plan.final_batch.spec.drop_remainder else 1):
        origin = " after the state" * bool(position.row)
        raise InvalidArgumentError(
            f"there is no element {request.index}{origin}: epoch {position.epoch} ends before it"
        )
    items, sources = get_provenance_items(rows), list_sources(node)
    names = name_sources(sources)
    file_count = int(items[:, FILE].max(initial=0)) + 1
    keys, file_indices = np.unique(items[:, SOURCE] * file_count + items[:, FILE], return_inverse=True)
    files = (
        pb.Provenance.File(source=names[sources[source].identity], path=sources[source].get_path(file_index))
        for source, file_index in (divmod(key, file_count) for key in keys.tolist())
    )
    return pb.Provenance(files=files, file_indices=file_indices.tolist(), row_indices=items[:, ROW].tolist())
