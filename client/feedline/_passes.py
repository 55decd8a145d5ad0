"""Reads one pass over a dataset for the framework adapters, and yields each element with the state after it.

gRPC can hang in a process that was forked from one that used it. In such a process, a new Python subprocess makes the
calls and sends the elements over a pipe.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from feedline._stream.receiver import StreamOptions
from feedline._wire.state import State
from feedline._wire.values import Element
from feedline.client import Client
from feedline.errors import FeedlineError, UnavailableError

_IMPORTING_PID = os.getpid()


class PassRequest(NamedTuple):
    address: str
    client_options: dict[str, Any]
    name: str
    stream_options: StreamOptions


class PassStep(NamedTuple):
    #: None in the only step of a pass that has no elements.
    element: Element | None
    state: State
    is_last: bool
    skipped_row_count: int


type _StepReader = Callable[[PassRequest], Generator[PassStep]]


def read_pass(request: PassRequest) -> Generator[PassStep]:
    return _run_reader(_read_elements, request)


def find_start(request: PassRequest) -> State:
    """Returns the state at which the stream of `request` begins, without waiting for an element."""
    [step] = _run_reader(_read_start, request)
    return step.state


def _run_reader(reader: _StepReader, request: PassRequest) -> Generator[PassStep]:
    return reader(request) if os.getpid() == _IMPORTING_PID else _read_in_subprocess(reader, request)


def _read_start(request: PassRequest) -> Generator[PassStep]:
    with Client(request.address, **request.client_options) as client:
        yield PassStep(None, client.stream(request.name, **request.stream_options).state_dict(), True, 0)


def _read_elements(request: PassRequest) -> Generator[PassStep]:
    with Client(request.address, **request.client_options) as client:
        stream = client.stream(request.name, **request.stream_options)
        next_element = next(stream, None)
        if next_element is None:
            yield PassStep(None, stream.state_dict(), True, stream.skipped_row_count)
        while (element := next_element) is not None:
            state = stream.state_dict()
            try:
                next_element = next(stream, None)
            except FeedlineError:
                yield PassStep(element, state, False, stream.skipped_row_count)
                raise
            yield PassStep(element, state, next_element is None, stream.skipped_row_count)


def _read_in_subprocess(reader: _StepReader, request: PassRequest) -> Generator[PassStep]:
    command = [sys.executable, "-c", f"import {__name__}; {__name__}._run_subprocess()"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            pickle.dump((reader, request), process.stdin)
            process.stdin.flush()
            while isinstance(message := pickle.load(process.stdout), PassStep):
                yield message
            if message is not None:
                raise message
        except EOFError, pickle.UnpicklingError:
            raise UnavailableError(f"the process that read {request.name!r} for this worker died") from None
        finally:
            process.kill()


def _run_subprocess() -> None:
    (reader, request), output = pickle.load(sys.stdin.buffer), sys.stdout.buffer

    def exit_when_stdin_closes() -> None:
        sys.stdin.buffer.read()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    threading.Thread(target=exit_when_stdin_closes, daemon=True).start()
    failure = None
    try:
        for step in reader(request):
            pickle.dump(step, output, pickle.HIGHEST_PROTOCOL)
            output.flush()
    except FeedlineError as error:
        failure = error
    pickle.dump(failure, output)
    output.flush()
    os._exit(0)
