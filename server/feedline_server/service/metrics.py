"""The metrics at /metrics. No label value comes from a client, so their number is bounded and they reveal no data."""

import functools
from collections.abc import Callable

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, Metric

from feedline.v1.pipeline_pb2 import Node
from feedline_server.fs import range_cache
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.progress import list_running_tasks
from feedline_server.runtime.watchdog import count_stalled_calls
from feedline_server.service.state_timer import BACKPRESSURED, OPENING, PRODUCING, SENDING

OPEN_STREAMS = Gauge("feedline_open_streams", "Read calls in progress.")
SENT_ELEMENTS = Counter("feedline_sent_elements", "Elements sent; a batch counts as one.")
SENT_BYTES = Counter("feedline_sent_bytes", "The decoded size of the elements sent.", ["transport"])
CALLS = Counter("feedline_calls", "Calls that have ended, by gRPC status.", ["method", "code"])
COMMIT_SECONDS = Histogram("feedline_commit_seconds", "The duration of successful commits.")
SHARED_MEMORY_BYTES = Gauge("feedline_shared_memory_bytes", "Shared memory allocated to open streams.")
WORKER_RESTARTS = Counter("feedline_worker_restarts", "Worker processes that exited and were replaced.")

STATE_SECONDS: dict[int, Counter] = {
    OPENING: Counter("feedline_opening_seconds", "Total time spent opening streams."),
    PRODUCING: Counter("feedline_frame_wait_seconds", "Total time that streams waited for their next frame."),
    SENDING: Counter("feedline_sending_seconds", "Total time that streams spent sending."),
    BACKPRESSURED: Counter("feedline_held_seconds", "Total time that streams waited for their reader or the network."),
}
#: By field of NodeMetrics.
NODE_COUNTERS = {
    "seconds": Counter("feedline_node_seconds", "Time in nodes without their inputs, summed over threads.", ["kind"]),
    "rows": Counter("feedline_node_rows", "Rows that nodes returned.", ["kind"]),
    "skipped": Counter("feedline_skipped_records", "Corrupt records, parts or files that were skipped.", ["kind"]),
}

_RUNNING_TASKS = Gauge("feedline_running_tasks", "Index builds, cache fills, replays and slow plugin calls.")
_STALLED_STAGES = Gauge("feedline_stalled_stages", "Stage calls that have run for over 10 s.")
_RESERVED_BYTES = Gauge("feedline_reserved_bytes", "The part of --max-memory reserved for windows and seen keys.")
_CACHE_BYTES = Gauge("feedline_cache_bytes", "The size of a cache's entries.", ["cache"])
_LIMITS = Gauge("feedline_limit", "The value of a flag that limits another metric.", ["setting"])
_LIMIT_SETTINGS = ("threads", "max_streams", "max_memory", "shm_bytes", "bucket_cache_bytes")
_CACHE_NAMES = ("memory", "array", "disk")

#: Called before each scrape. Streams accumulate their measurements locally, and these add them to the counters.
scrape_hooks: list[Callable[[], None]] = []


def run_scrape_hooks() -> None:
    for hook in scrape_hooks:
        hook()


def collect_families() -> list[Metric]:
    run_scrape_hooks()
    return [*REGISTRY.collect()]


def register_environment_gauges(environment: RuntimeEnvironment) -> None:
    for operator in Node.DESCRIPTOR.oneofs_by_name["op"].fields:  # rate() misses the first increase of a new series.
        NODE_COUNTERS["skipped"].labels(operator.name)
    _RUNNING_TASKS.set_function(lambda: len(list_running_tasks()))
    _STALLED_STAGES.set_function(count_stalled_calls)
    _RESERVED_BYTES.set_function(lambda: environment.memory_pool.reserved_bytes)
    for name in _CACHE_NAMES:
        cache = getattr(environment, f"{name}_cache")
        _CACHE_BYTES.labels(name).set_function(functools.partial(getattr, cache, "nbytes"))
    _CACHE_BYTES.labels("decoder").set_function(lambda: environment.decoder_cache.nbytes)
    _CACHE_BYTES.labels("bucket").set_function(range_cache.get_cached_bytes)
    for name in (*_LIMIT_SETTINGS, *(f"{name}_cache_bytes" for name in _CACHE_NAMES)):
        _LIMITS.labels(name).set(getattr(environment.settings, name))
