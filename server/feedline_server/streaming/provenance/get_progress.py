"""The GetProgress call. It may block."""

from feedline.v1 import provenance_pb2 as pb
from feedline_server.plan.tracing import list_sources, name_sources
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.streaming.positions import report_corrupt_states
from feedline_server.streaming.provenance.opening import check_files, open_position
from feedline_server.streaming.provenance.progress import ProgressCounter, sum_tallies
from feedline_server.streaming.provenance.selection import Consumed, Selection


def get_progress(dataset_manager: DatasetManager, request: pb.GetProgressRequest) -> pb.Progress:
    record = dataset_manager.catalog.get_dataset(request.name)
    with report_corrupt_states():
        plan, position, context = open_position(dataset_manager, record, request.position)
        check_files(plan.row_node)
        state = dataset_manager.cursor_cache.find_nearest_cursor(record, plan, position)
        consumed = Consumed(plan.row_node, (), position.epoch, Selection(position.row), state).clip_to_length(context)
        counter = ProgressCounter(context)
        tallies, passes = sum_tallies(counter.count_rows(consumed)), counter.find_passes(consumed)
    names, progress = name_sources(tally.source for tally in tallies.values()), pb.Progress()
    for identity, (source, row_count, token_count) in tallies.items():
        identities = [use.identity for use in list_sources(source.node, source.input_names)]
        epoch = min((passes[item][0] for item in identities if item in passes), default=position.epoch)
        progress.sources.add(source=names[identity], row_count=row_count, token_count=token_count, epoch=epoch)
    return progress
