"""Starts the workers, and replaces one that exits or hangs."""

import asyncio
import dataclasses
import logging
import signal
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline.errors import FailedPreconditionError, FeedlineError
from feedline_server.common.logs import log_event
from feedline_server.common.settings import Settings, Size
from feedline_server.runtime.usage import UsageTable
from feedline_server.service import metrics
from feedline_server.service.statuses import RetryableError
from feedline_server.service.supervision.channel import Call, WorkerConfiguration
from feedline_server.service.supervision.worker_process import WorkerProcess
from feedline_server.service.tasks import cancel_tasks, start_task, wait_for_tasks

log = logging.getLogger(__name__)

_PING_INTERVAL_SECONDS = 1.0
#: After one such timeout a worker gets no new calls, and after this many in a row it is killed.
_PING_TIMEOUT_SECONDS, _MAX_MISSED_PINGS = 10.0, 6
#: The delay doubles after each start that fails.
_MIN_RESTART_DELAY_SECONDS, _MAX_RESTART_DELAY_SECONDS = 0.5, 30.0
#: The time that a worker gets to exit after --grace.
_EXIT_TIMEOUT_SECONDS = 5.0


class WorkerSet:
    def __init__(
        self,
        settings: Settings,
        addresses: list[str],
        service_key: bytes,
        usage_descriptor: int,
        set_ready: Callable[[bool], Awaitable[None]],
    ) -> None:
        """`set_ready` is told whether any worker is running, whenever one has exited or has been replaced."""
        self._settings, self._usage, self._set_ready = settings, UsageTable(usage_descriptor), set_ready
        # This cache is a ring buffer that never shrinks, so it cannot be shared on demand like the other budgets.
        bucket_cache_bytes = Size(max(settings.bucket_cache_bytes // settings.worker_count, 1))
        worker_settings = dataclasses.replace(
            settings, workers=settings.worker_count, bucket_cache_bytes=bucket_cache_bytes
        )
        self._configuration = WorkerConfiguration(worker_settings, 0, usage_descriptor, addresses, service_key, [], [])
        self._workers: dict[int, WorkerProcess] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, spec_files: Sequence[Sequence[Path]]) -> None:
        """Starts a worker for each item of `spec_files`, which creates those datasets. Raises the first error."""
        self._configuration = self._configuration._replace(spec_files=[path for paths in spec_files for path in paths])
        try:
            async with asyncio.TaskGroup() as starts:
                for index, paths in enumerate(spec_files):
                    starts.create_task(self._start_worker(index, [*paths]))
        except* FeedlineError as errors:
            raise errors.exceptions[0] from None
        for index in self._workers:
            start_task(self._supervise_worker(index), self._tasks)

    def list_ready_workers(self) -> list[WorkerProcess]:
        return [worker for _, worker in sorted(self._workers.items()) if worker.is_ready]

    def list_available_workers(self) -> list[WorkerProcess]:
        """Returns the ready workers, without the unresponsive ones unless all are."""
        ready_workers = self.list_ready_workers()
        return [worker for worker in ready_workers if worker.is_responsive] or ready_workers

    async def stop(self) -> None:
        """Stops the workers gracefully, and kills those that do not exit in time."""
        await cancel_tasks(self._tasks)
        exits = {asyncio.create_task(worker.wait_for_exit()) for worker in self._workers.values()}
        for worker in self._workers.values():
            worker.send_signal(signal.SIGTERM)
        await wait_for_tasks(exits, self._settings.grace + _EXIT_TIMEOUT_SECONDS)
        self.close()
        await wait_for_tasks(exits)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.send_signal(signal.SIGKILL)

    async def _start_worker(self, index: int, new_spec_files: list[Path]) -> None:
        try:
            worker = self._workers[index] = await WorkerProcess.spawn(index, self._configuration.usage_descriptor)
        except OSError as error:
            raise FailedPreconditionError(f"cannot start worker {index + 1}: {error.strerror}") from None
        configuration = self._configuration._replace(worker_index=index, new_spec_files=new_spec_files)
        try:
            await worker.run_call(Call("start", configuration))
        except (FeedlineError, RetryableError) as error:
            if isinstance(error, RetryableError):  # It is exiting, and a signal would replace its own status.
                with suppress(TimeoutError):
                    await asyncio.wait_for(worker.wait_for_exit(), _EXIT_TIMEOUT_SECONDS)
            worker.send_signal(signal.SIGKILL)
            exit_status = await worker.wait_for_exit()
            self._usage.clear_row(index)
            if isinstance(error, FeedlineError):
                raise
            raise FailedPreconditionError(f"worker {index + 1} {exit_status} while it was starting") from None
        worker.is_ready = True

    async def _supervise_worker(self, index: int) -> None:
        while True:
            worker, ping_tasks = self._workers[index], set[asyncio.Task[None]]()
            start_task(_kill_if_hung(worker), ping_tasks, self._tasks)
            exit_status = await worker.wait_for_exit()
            self._usage.clear_row(index)
            await cancel_tasks(ping_tasks)
            log_event(log, "worker_exited", logging.WARNING, worker=index + 1, pid=worker.pid, status=exit_status)
            await self._set_ready(bool(self.list_ready_workers()))
            await self._restart_worker(index)
            metrics.WORKER_RESTARTS.inc()
            await self._set_ready(True)

    async def _restart_worker(self, index: int) -> None:
        delay_seconds = _MIN_RESTART_DELAY_SECONDS
        while True:
            try:
                return await self._start_worker(index, [])
            except FeedlineError as error:
                log.error("cannot restart worker %d; retrying in %.1f s: %s", index + 1, delay_seconds, error)
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, _MAX_RESTART_DELAY_SECONDS)


async def call_workers(
    workers: Iterable[WorkerProcess], call: Call, timeout_seconds: float | None = None
) -> dict[WorkerProcess, Any]:
    """Returns the result of each worker that neither exits nor times out. Raises the first worker's error, if any."""

    async def call_worker(worker: WorkerProcess) -> tuple[WorkerProcess, Any] | None:
        with suppress(RetryableError, TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                return worker, await worker.run_call(call)
        return None

    results: dict[WorkerProcess, Any] = {}
    for outcome in await asyncio.gather(*map(call_worker, workers), return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.update([outcome] if outcome else [])
    return results


async def _kill_if_hung(worker: WorkerProcess) -> None:
    """Counts timeouts rather than seconds, so that suspending the whole server kills no worker."""
    missed_count = 0
    while missed_count < _MAX_MISSED_PINGS:
        await asyncio.sleep(_PING_INTERVAL_SECONDS)
        with suppress(RetryableError):
            try:
                await asyncio.wait_for(worker.run_call(Call("answer_ping")), _PING_TIMEOUT_SECONDS)
                missed_count = 0
            except TimeoutError:
                missed_count += 1
        worker.is_responsive = not missed_count
    log.error("worker %d has not responded to %d pings, so it is killed", worker.index + 1, missed_count)
    worker.send_signal(signal.SIGKILL)
