"""The main loop of a worker process. It imports no large library, so that a worker that needs none starts quickly."""

import contextlib
import faulthandler
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection

from feedline_server.common.parent_process import call_on_parent_exit

#: A worker's reply when it has not cached the stage.
STAGE_REQUEST = b""


def serve_tasks(run_task: Callable[[str, Callable[[], bytes], bytes], bytes]) -> None:
    """`run_task` takes a stage's key, a function that fetches the stage, and the input. It returns the reply."""
    descriptor, server_pid = map(int, sys.argv[1:])
    # If a plugin's child process inherited the socket, the server would not notice this worker's death.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=lambda: os.dup2(0, descriptor))
    faulthandler.enable()
    call_on_parent_exit(server_pid, lambda: os._exit(0))
    connection = Connection(descriptor)

    def fetch_stage() -> bytes:
        connection.send_bytes(STAGE_REQUEST)
        return connection.recv_bytes()

    with contextlib.suppress(EOFError, OSError):
        while True:
            stage_key, stage_input = connection.recv_bytes().decode(), connection.recv_bytes()
            connection.send_bytes(run_task(stage_key, fetch_stage, stage_input))
