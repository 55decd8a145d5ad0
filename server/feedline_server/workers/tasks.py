"""The serialized form of a stage's task and result, and the code that runs the task in a worker.

These pickles pass only between the server and its configured workers. Nothing from a client is unpickled.
"""

import copyreg
import functools
import hashlib
import importlib.metadata
import io
import logging
import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.errors import FailedPreconditionError, FeedlineError, ResourceExhaustedError
from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.runtime.stage_executor import Stage

log = logging.getLogger(__name__)

_MAX_CACHED_STAGES = 32
_cached_stages: dict[str, Stage] = {}


class TaskResult(NamedTuple):
    block: Block
    seconds: float
    error: Exception | None = None


class _Pickler(pickle.Pickler):
    # A small binary column can be a view of a whole mapped file, so only its own values are pickled.
    dispatch_table = copyreg.dispatch_table | {
        BinaryColumn: lambda column: (BinaryColumn.from_lengths, (column.lengths, column.concat_values()))
    }


def serialize(value: Any) -> bytes:
    _Pickler(output := io.BytesIO(), protocol=5).dump(value)
    return output.getvalue()


def serialize_stage(stage: Stage) -> tuple[str, bytes]:
    """Returns the key under which workers cache the stage, and its pickle, which can hold a whole tokenizer."""
    serialized_stage = serialize(stage)
    return hashlib.sha256(serialized_stage).hexdigest(), serialized_stage


def run_task(stage_key: str, fetch_stage: Callable[[], bytes], stage_input: bytes) -> bytes:
    """Returns a serialized `TaskResult`. It is not thread-safe: a worker runs one task at a time."""
    try:
        stage = _cached_stages[stage_key] = (
            _cached_stages.pop(stage_key) if stage_key in _cached_stages else pickle.loads(fetch_stage())
        )
        if len(_cached_stages) > _MAX_CACHED_STAGES:
            del _cached_stages[next(iter(_cached_stages))]
        start_time = time.perf_counter()
        return serialize(TaskResult(stage(*pickle.loads(stage_input)), time.perf_counter() - start_time))
    except FeedlineError as error:
        return serialize(TaskResult(EMPTY_BLOCK, 0, error))
    except MemoryError:
        return serialize(TaskResult(EMPTY_BLOCK, 0, ResourceExhaustedError("a worker is out of memory")))
    except ImportError as error:
        message = f"a worker cannot import {error.name}; install the server's packages there too"
        return serialize(TaskResult(EMPTY_BLOCK, 0, FailedPreconditionError(message)))
    except Exception as error:
        log.exception("a stage failed")
        return serialize(TaskResult(EMPTY_BLOCK, 0, RuntimeError(f"in a worker, whose log has the details: {error!r}")))


@functools.cache
def get_package_version() -> str:
    return importlib.metadata.version("feedline")


def run_remote_task(server_version: str, stage_key: str, stage: bytes, stage_input: bytes) -> bytes:
    """As `run_task`, on another machine, whose package version may differ."""
    if server_version == get_package_version():
        return run_task(stage_key, lambda: stage, stage_input)
    message = (
        f"the server runs Feedline {server_version}, but a worker has {get_package_version()}; install the same on both"
    )
    return serialize(TaskResult(EMPTY_BLOCK, 0, FailedPreconditionError(message)))


def deserialize_result(serialized_result: bytes) -> TaskResult:
    """Raises the stage's error, if it had one."""
    result: TaskResult = pickle.loads(serialized_result)
    if result.error:
        raise result.error
    return result
