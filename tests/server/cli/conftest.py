import contextlib
import io
import json
import os
import pty
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

from feedline_server.cli import app
from support.servers import FEEDLINE_COMMAND, ROOT, Server


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server with the test plugins, which also listens at `socket_address`."""
    directory = tmp_path_factory.mktemp("cli")
    socket_address = f"unix:{directory}/s"
    plugin = ROOT / "tests/support/functions.py"
    server = Server(directory, f"--plugin={plugin}", f"--listen={socket_address}", "--threads=2")
    server.socket_address = socket_address
    yield server
    server.stop()


@pytest.fixture
def run_command(server, monkeypatch, capsys):
    """Runs a `feedline` command in this process, which saves the startup time of an interpreter."""
    monkeypatch.setenv("FEEDLINE_SERVER", server.address)

    def run_command(*arguments, stdin=""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["feedline", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as system_exit:
            app.run()
        code, (stdout, stderr) = system_exit.value.code, capsys.readouterr()
        if isinstance(code, str):  # The interpreter would print it and exit with 1.
            code, stderr = 1, f"{stderr}{code}\n"
        return CommandResult(code, stdout, stderr)

    return run_command


@pytest.fixture
def get_output(run_command):
    """Runs a command that must succeed, and returns its output, parsed if it has --json."""

    def get_output(*arguments, **options):
        result = run_command(*arguments, **options)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return get_output


@pytest.fixture
def start_on_terminal(server):
    """Starts a command on a pseudo-terminal. Yields the process and `read_until(text)`, which returns the output."""

    @contextlib.contextmanager
    def start_on_terminal(*arguments):
        controller, terminal = pty.openpty()
        environment = {**os.environ, "FEEDLINE_SERVER": server.address, "TERM": "xterm", "COLUMNS": "200"}
        command = [*FEEDLINE_COMMAND, *map(str, arguments)]
        # A shell's background job ignores SIGINT, and a child would inherit that. A handler is not inherited.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment)
        signal.signal(signal.SIGINT, previous_handler)
        os.close(terminal)
        output = bytearray()

        def read_until(text):
            while text.encode() not in output:
                output.extend(os.read(controller, 1 << 16))
            return output.decode(errors="ignore")

        try:
            yield process, read_until
        finally:
            process.kill()
            process.wait()
            os.close(controller)

    return start_on_terminal
