"""Datasets as a format 1 store has them: migrated, and without the checks of a new one."""

from feedline.v1.store_pb2 import StoredPlan
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.input_reader import InputReader
from feedline_server.exports.tables import to_record_batch
from feedline_server.store.migrations import migrate_plan


def read_format_1(local, dataset):
    """Returns every row, as Python values."""
    pipeline = migrate_plan(StoredPlan(pipeline=dataset.to_proto())).pipeline
    environment = local.dataset_manager.environment
    node = local.build_plan(pipeline, pins={}).output
    reader, rows = InputReader(node, ExecutionContext(environment), 0, 0, b""), []
    while (block := reader.read_block(1000)) is not None:
        rows += to_record_batch(block, node.schema).to_pylist() if block.row_count else []
    return rows


def store_as_format_1(local, name, dataset, equivalent=None):
    """Stores the spec of `dataset` as format 1, with the schema and pins of `equivalent`, by default its own."""
    plan = local.build_plan(equivalent or dataset)
    description, stored = plan.to_dataset_message(), plan.to_stored_plan()
    description.name = name
    stored.pipeline.CopyFrom(dataset.to_proto())
    stored.ClearField("format")
    local.dataset_manager.catalog.add_version(description, stored, lambda record: True)
