"""A pool of worker processes on this machine.

Each worker is a new interpreter, since gRPC does not survive a fork. It runs one task at a time, so its death fails
only that task's stream; the standard library's pools fail every pending task when one worker dies.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection

from feedline.errors import FailedPreconditionError, UnavailableError
from feedline_server.kernels.jit import Int64Array
from feedline_server.runtime.process import describe_exit_status, get_process_cpu_clock
from feedline_server.runtime.scheduler import use_cpu_clock
from feedline_server.runtime.stage_executor import format_row_range
from feedline_server.runtime.task_context import TaskCancelledError
from feedline_server.runtime.watchdog import POLL_INTERVAL_SECONDS
from feedline_server.workers.task_loop import STAGE_REQUEST


class WorkerPool:
    """Starts workers on demand. A call holds a compute slot, so only slow calls cause more than --threads."""

    def __init__(self, module: str, max_idle_count: int) -> None:
        """`module` is the workers' main module, which calls `serve_tasks`."""
        self._module, self._max_idle_count = module, max_idle_count
        self._workers: set[_Worker] = set()
        self._idle_workers: list[_Worker] = []
        self._is_closed = False

    def start_worker(self) -> None:
        """Starts a worker unless one is idle, without waiting for it."""
        self._idle_workers.append(self._acquire_worker())

    def run_task(
        self, stage_key: str, stage: bytes, stage_input: bytes, indices: Int64Array, poll: Callable[[], object]
    ) -> bytes:
        """Returns the worker's reply. `poll` is called while waiting, and may raise TaskCancelledError."""
        worker = self._acquire_worker()
        try:
            reply = worker.run_task(stage_key, stage, stage_input, poll)
        except TaskCancelledError:
            self._terminate_worker(worker)
            raise
        except EOFError, OSError:
            exit_reason = self._terminate_worker(worker)
            if self._is_closed:
                raise UnavailableError("the server is stopping") from None
            raise FailedPreconditionError(
                f"{format_row_range(indices)}: the worker process {exit_reason}; "
                "look in the server's log for a crash, and check its memory limit"
            ) from None
        if len(self._idle_workers) < self._max_idle_count:
            self._idle_workers.append(worker)
        else:
            self._terminate_worker(worker)
        return reply

    def _acquire_worker(self) -> _Worker:
        while True:
            try:
                worker = self._idle_workers.pop()
            except IndexError:
                self._workers.add(worker := _Worker(self._module))
                return worker
            if worker.process.poll() is None:
                return worker
            self._terminate_worker(worker)

    def _terminate_worker(self, worker: _Worker) -> str:
        """Returns a description of its exit status."""
        self._workers.discard(worker)
        worker.connection.close()
        worker.process.kill()
        return describe_exit_status(worker.process.wait())

    def close(self) -> None:
        self._is_closed = True
        for worker in self._workers.copy():
            worker.process.kill()
            worker.process.wait()


class _Worker:
    def __init__(self, module: str) -> None:
        server_socket, worker_socket = socket.socketpair()
        with worker_socket:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(worker_socket.fileno()), str(os.getpid())],
                pass_fds=[worker_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                # There is already one worker for each core.
                env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C goes to the server, which then terminates its workers.
            )
        self.connection = Connection(server_socket.detach())

    def run_task(self, stage_key: str, stage: bytes, stage_input: bytes, poll: Callable[[], object]) -> bytes:
        """Raises EOFError or OSError if the worker dies."""
        # A short call keeps its slot even if the worker sleeps. Otherwise every stream would start its own workers.
        with use_cpu_clock(None):
            self.connection.send_bytes(stage_key.encode())
            self.connection.send_bytes(stage_input)
            if (reply := self._receive_reply(poll)) != STAGE_REQUEST:
                return reply
            self.connection.send_bytes(stage)
            return self._receive_reply(poll)

    def _receive_reply(self, poll: Callable[[], object]) -> bytes:
        if not self.connection.poll(POLL_INTERVAL_SECONDS):
            with use_cpu_clock(get_process_cpu_clock(self.process.pid)):
                while not self.connection.poll(POLL_INTERVAL_SECONDS):
                    poll()
        return self.connection.recv_bytes()
