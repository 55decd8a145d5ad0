"""Decides which streams of a dataset must be served by the same worker."""

import enum

from feedline_server.execution.properties import Access
from feedline_server.plan.lineage import walk_upstream
from feedline_server.store.catalog import get_version
from feedline_server.streaming.dataset_manager import DatasetManager

#: A dataset's streams may use all workers if its copies then take at most this fraction of a budget.
_MAX_BUDGET_FRACTION = 0.25


class Placement(enum.Enum):
    #: Each stream may be on any worker.
    ANY = enum.auto()
    #: The ranks of one job are on one worker, where they share a scan or the chunks that it decodes.
    BY_JOB = enum.auto()
    #: All streams are on one worker, because each would hold a large copy of the rows.
    BY_DATASET = enum.auto()


def choose_placement(datasets: DatasetManager, name: str, version_number: int) -> Placement:
    """It may have to plan the dataset, so it may block."""
    settings, record = datasets.environment.settings, datasets.catalog.get_dataset(name)
    version = get_version(record, version_number)
    output = datasets.get_plan(record, version, waits_for_caches=False).output
    held_bytes = sum(node.held_bytes for node in walk_upstream(output, stops_at_caches=True))
    if held_bytes * settings.worker_count > _MAX_BUDGET_FRACTION * min(settings.disk_cache_bytes, settings.max_memory):
        return Placement.BY_DATASET
    properties = output.properties
    is_mostly_decoding = properties.access is Access.RANDOM_PREFERS_ORDER and not properties.compute_intensive
    # The description is indexed even while a cache is filling, which the plan is not.
    return Placement.ANY if version.description.indexed and not is_mostly_decoding else Placement.BY_JOB
