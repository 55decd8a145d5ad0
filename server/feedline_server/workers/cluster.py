"""Runs stages as tasks on a Ray cluster, through Ray Client. Ray itself retries the tasks of a lost worker."""

import contextlib
import logging
import os
import re
import threading
import time
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from feedline.errors import FailedPreconditionError, FeedlineError, InvalidArgumentError, UnavailableError
from feedline_server.columnar.block import Block
from feedline_server.runtime.scheduler import TaskPool, blocking
from feedline_server.runtime.stage_executor import StageExecutor, StageHandle, StageInput, format_row_range
from feedline_server.runtime.task_context import TaskCancelledError
from feedline_server.runtime.watchdog import POLL_INTERVAL_SECONDS, WatchedCall
from feedline_server.workers import tasks

log = logging.getLogger(__name__)

#: The target duration of a task. Submitting one costs several milliseconds.
_TARGET_TASK_SECONDS = 0.05
_MAX_TASKS_PER_BLOCK = 256
#: Stages are pure, so retries are safe. The limit is for a row that kills every worker.
_MAX_RETRIES = 3
#: The process that the head node forks for each client occasionally dies at startup.
_CONNECTION_ATTEMPTS = 3


class _StoredStage(NamedTuple):
    key: str
    #: Its reference in the cluster's object store.
    object_ref: Any


class _Session:
    """One connection, and the objects that are valid only while it lasts."""

    def __init__(self, ray: Any, address: str) -> None:
        # Closing the client during Ray's own reconnection can hang forever. A new session loses nothing.
        os.environ.setdefault("RAY_CLIENT_RECONNECT_GRACE_PERIOD", "0")
        for attempts_left in reversed(range(_CONNECTION_ATTEMPTS)):
            ray.shutdown()
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
                break
            except Exception as error:  # A refusal, a wrong version and a wrong token have no common base class.
                if not (attempts_left and isinstance(error, ConnectionAbortedError)):
                    raise UnavailableError(f"cannot connect to the Ray cluster at {address}: {error}") from None
        self.remote_function = ray.remote(num_cpus=1, max_retries=_MAX_RETRIES)(tasks.run_remote_task)
        self.stages: WeakKeyDictionary[StageHandle, _StoredStage] = WeakKeyDictionary()


class RayExecutor(StageExecutor):
    def __init__(self, address: str, pool: TaskPool) -> None:
        super().__init__(pool)
        if not re.fullmatch(r"ray://[^/\s]+:\d+", address):
            raise InvalidArgumentError(
                f"--executor is {address!r}; it must be ray://HOST:PORT, usually with port 10001"
            )
        try:
            import ray
        except ImportError:
            raise FailedPreconditionError("--executor needs the ray extra: pip install 'feedline[ray]'") from None
        self._ray, self._address = ray, address
        self._seconds_per_row: WeakKeyDictionary[StageHandle, float] = WeakKeyDictionary()
        self._connect_lock = threading.Lock()
        #: The time and the message of the last failed attempt to reconnect.
        self._last_failure = float("-inf"), ""
        self._session: _Session | None = _Session(ray, address)

    def count_tasks(self, handle: StageHandle, row_count: int, parallelize: bool) -> int:
        """Depends on the cost of the rows and not on the cluster's size, so that an autoscaler sees the demand."""
        if handle not in self._seconds_per_row:
            return self._pool.slot_count
        return min(round(row_count * self._seconds_per_row[handle] / _TARGET_TASK_SECONDS), _MAX_TASKS_PER_BLOCK)

    def map_inputs(self, handle: StageHandle, inputs: list[StageInput]) -> list[Block]:
        with blocking():
            results = self._run_with_reconnect(handle, inputs)
        row_count = sum(stage_input.block.row_count for stage_input in inputs)
        self._seconds_per_row[handle] = sum(result.seconds for result in results) / row_count
        return [result.block for result in results]

    def _run_with_reconnect(self, handle: StageHandle, inputs: list[StageInput]) -> list[tasks.TaskResult]:
        start_time, lost_session = time.monotonic(), None
        while True:
            session = self._get_session(start_time, lost_session)
            try:
                return self._run_tasks(session, handle, inputs)
            except FeedlineError:
                raise
            except Exception as error:
                if session is self._session and self._is_connected():
                    raise
                if lost_session:
                    raise UnavailableError(f"the Ray cluster at {self._address} is gone: {error}") from None
                lost_session = session

    def _get_session(self, start_time: float, lost_session: _Session | None) -> _Session:
        """Reconnects if necessary. That can take 30 s, so a failure also fails the callers that waited for it."""
        with self._connect_lock:
            if self._session is None or self._session is lost_session:
                failure_time, message = self._last_failure
                if failure_time > start_time:
                    raise UnavailableError(message)
                log.warning("lost the Ray cluster at %s; connecting again", self._address)
                self._session = None
                try:
                    self._session = _Session(self._ray, self._address)
                except UnavailableError as error:
                    self._last_failure = time.monotonic(), str(error)
                    raise
            return self._session

    def _is_connected(self) -> bool:
        try:
            self._ray.cluster_resources()
        except Exception:
            return False
        return True

    def _run_tasks(self, session: _Session, handle: StageHandle, inputs: list[StageInput]) -> list[tasks.TaskResult]:
        if handle not in session.stages:
            key, serialized_stage = tasks.serialize_stage(handle.stage)
            session.stages[handle] = _StoredStage(key, self._ray.put(serialized_stage))
        arguments = tasks.get_package_version(), *session.stages[handle]
        result_refs = [session.remote_function.remote(*arguments, tasks.serialize(item)) for item in inputs]
        results: list[tasks.TaskResult] = []
        try:
            for result_ref, stage_input in zip(result_refs, inputs, strict=True):
                results.append(tasks.deserialize_result(self._wait_for_result(result_ref, handle, stage_input)))
        except (FeedlineError, TaskCancelledError) as error:
            with contextlib.suppress(Exception):  # The stream's own error is the one to report.
                for result_ref in result_refs[len(results) :]:
                    # Only killing its worker ends a task that hangs.
                    self._ray.cancel(result_ref, force=isinstance(error, TaskCancelledError))
            raise
        return results

    def _wait_for_result(self, result_ref: Any, handle: StageHandle, stage_input: StageInput) -> bytes:
        errors = self._ray.exceptions
        with WatchedCall(handle.description, stage_input.indices) as call:
            while True:
                try:
                    result: bytes = self._ray.get(result_ref, timeout=POLL_INTERVAL_SECONDS)
                    return result
                except errors.GetTimeoutError:
                    call.poll()
                except (errors.WorkerCrashedError, errors.NodeDiedError, errors.OutOfMemoryError) as error:
                    raise FailedPreconditionError(
                        f"{format_row_range(stage_input.indices)}: Ray's workers died in each of {1 + _MAX_RETRIES} "
                        f"attempts ({type(error).__name__}); look in their logs for a crash, and check their memory "
                        "limit"
                    ) from None

    def close(self) -> None:
        self._ray.shutdown()
