"""A private server subprocess, for notebooks and tests."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import IO, Any

from feedline import Client
from feedline.errors import FailedPreconditionError
from feedline_server.common.settings import Settings


class EmbeddedClient(Client):
    """A client whose server stops when the client is closed or garbage-collected, or when this process exits."""

    def __init__(self, arguments: list[str]) -> None:
        directory = tempfile.mkdtemp(prefix="feedline-")  # Mode 0700, so only this user can reach the socket.
        super().__init__(f"unix:{directory}/socket", reconnect_timeout=5)
        command = [
            sys.executable,
            "-m",
            "feedline_server",
            "serve",
            f"--store={directory}",
            f"--listen={self.address}",
        ]
        # Variables that stand for flags would override the arguments' defaults.
        environment = {
            name: value for name, value in os.environ.items() if not re.match("FEEDLINE_(?!KERNEL_DIR$)", name)
        }
        server = subprocess.Popen(
            [*command, "--grace=0", f"--parent={os.getpid()}", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env=environment,
            start_new_session=True,  # Interrupting a notebook's cell must not stop the server.
        )
        self._stop_server = weakref.finalize(self, _stop_server, server, directory, os.getpid())
        last_lines: deque[str] = deque(maxlen=20)
        log_thread = threading.Thread(
            target=_forward_log, args=(server.stderr, last_lines), name="feedline-log", daemon=True
        )
        log_thread.start()
        assert server.stdout is not None
        if not server.stdout.readline():
            self._stop_server()
            log_thread.join(5)
            raise FailedPreconditionError(f"the embedded server did not start: {''.join(last_lines).strip()}")

    def close(self) -> None:
        super().close()
        self._stop_server()


def embedded(*spec_files: str | os.PathLike[str], **settings: Any) -> EmbeddedClient:
    """Starts a private server process, and returns a client for it.

    Args:
        spec_files: Spec files to serve, each as a dataset that is named after the file.
        settings: The flags of `feedline serve`, as in `data_root="/data"`. By default the data root is the current
            directory, the store is temporary, and `workers` is 1.

    Raises:
        FailedPreconditionError: The server did not start. The message contains the end of its log.
    """
    return EmbeddedClient(
        [*_build_flags({"data_root": os.getcwd(), "workers": 1, **settings}), "--", *map(str, spec_files)]
    )


def _build_flags(settings: dict[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if value is False and getattr(Settings, name, None) is True:
            yield "--no-" + name.replace("_", "-")
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is not None and item is not False:
                yield "--" + name.replace("_", "-") + ("" if item is True else f"={item}")


def _forward_log(log: IO[str], last_lines: deque[str]) -> None:
    """Copies the server's log to `sys.stderr`, since a notebook does not show what is written to descriptor 2."""
    with log:
        for line in log:
            last_lines.append(line)
            print(line, end="", file=sys.stderr)


def _stop_server(server: subprocess.Popen[str], directory: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # Not in a forked worker.
        server.terminate()
        server.wait()
        assert server.stdout is not None
        server.stdout.close()
        shutil.rmtree(directory, ignore_errors=True)
