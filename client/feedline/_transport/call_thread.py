"""gRPC calls on a background thread, with retries.

A signal handler can raise an exception in the main thread at almost any bytecode, and gRPC's Python code can then leave
a lock held that all calls on the channel need. So the caller's thread never starts or cancels a call.
"""

import _thread
import contextlib
import itertools
import os
import queue
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import grpc

from feedline._transport.calls import UnaryCall
from feedline._transport.connection import Connection
from feedline._transport.flow_control import MIN_WINDOW_BYTES
from feedline._transport.forks import start_fork_safe_call
from feedline._transport.retry import RetryPolicy
from feedline.errors import FailedPreconditionError, UnavailableError


class CallThread[Event](ABC):
    """Repeats `_attempt_call` until it returns the final event. After a permanent failure, the error is that event.

    The caller's methods can be interrupted at any bytecode and called again.
    """

    def __init__(self, name: str, connection: Connection, get_channel: Callable[[int], Any]) -> None:
        self._name, self._connection, self._get_channel = name, connection, get_channel
        self._retry_policy = RetryPolicy(connection)
        self._events: queue.SimpleQueue[Event | BaseException] = queue.SimpleQueue()
        #: The event that has left the queue and has not been acknowledged, if any.
        self._pending: list[Event | BaseException] = []
        #: Called after each new event, and on cancellation.
        self.listeners: set[Callable[[], None]] = set()
        self._cancelled = False
        self._call: Any = None
        self._pid = os.getpid()

    def start(self) -> None:
        _thread.start_new_thread(self._run, ())  # Unlike Thread.start, this is atomic with respect to signal handlers.

    def has_event(self) -> bool:
        """Returns whether `peek_event` would return without blocking."""
        return bool(self._pending) or not self._events.empty() or os.getpid() != self._pid

    def peek_event(self) -> Event | BaseException:
        """Waits for an event, and returns the same one until `acknowledge_event` is called."""
        if os.getpid() != self._pid:
            return FailedPreconditionError("this stream was opened before a fork; open one in this process")
        if not self._pending:
            # One C call moves the event from the queue to the list, so no signal handler can run in between.
            self._pending.extend(itertools.starmap(self._events.get, [()]))
        return self._pending[0]

    def acknowledge_event(self) -> None:
        self._pending.clear()

    def cancel(self) -> None:
        self._cancelled = True
        if os.getpid() == self._pid:
            if self._call is not None and not sys.is_finalizing():
                _thread.start_new_thread(self._cancel_call, ())
            self._notify_listeners()

    @abstractmethod
    def _attempt_call(self) -> Event | None:
        """Returns the final event, or None if the call must be repeated."""

    def _release_resources(self) -> None:
        self._cancel_call()
        # Freeing a call takes its lock. At interpreter exit, a gRPC thread may have been stopped while holding it.
        self._call = None

    def _start_call(self, method: Callable[..., Any], request: bytes) -> None:
        metadata = self._connection.build_metadata()
        self._call = start_fork_safe_call(lambda: method(request, metadata=metadata))
        if self._cancelled:
            self._cancel_call()

    def _cancel_call(self) -> None:
        if (call := self._call) is not None:
            call.cancel()

    def _publish_event(self, event: Event | BaseException) -> None:
        self._events.put(event)
        self._notify_listeners()

    def _notify_listeners(self) -> None:
        for listener in self.listeners.copy():
            listener()

    def _run(self) -> None:
        threading.current_thread().name = self._name
        self._publish_event(self._get_final_event())

    def _get_final_event(self) -> Event | BaseException:
        try:
            while not self._cancelled:
                try:
                    if (event := self._attempt_call()) is not None:
                        return event
                except grpc.RpcError as rpc_error:
                    rpc_error.__traceback__ = (
                        None  # The error is the call object, which would stay in a reference cycle.
                    )
                    if not self._cancelled:
                        time.sleep(self._retry_policy.get_delay(rpc_error))
            raise FailedPreconditionError("the stream is closed")
        except Exception as error:
            with contextlib.suppress(queue.Empty):
                while self._cancelled:  # Release the memory of frames that will never be read.
                    self._events.get_nowait()
            return error
        finally:
            self._release_resources()


class UnaryCallThread[T](CallThread[bytes]):
    """A unary call, whose only event is the response."""

    def __init__(self, connection: Connection, get_channel: Callable[[int], Any], call: UnaryCall[T]) -> None:
        super().__init__("feedline-call", connection, get_channel)
        self._unary_call = call

    def get_result(self) -> T:
        if isinstance(event := self.peek_event(), BaseException):
            raise event
        return self._unary_call.parse(event)

    def _attempt_call(self) -> bytes | None:
        method = self._get_channel(MIN_WINDOW_BYTES).unary_unary(self._unary_call.path)
        self._start_call(method.future, self._unary_call.request)
        try:
            response: bytes | None = self._call.result()
        except grpc.FutureCancelledError:  # By the caller, or by a fork.
            return None
        if response is None:
            raise UnavailableError(f"{self._connection.address} ended the call with status OK but no response")
        self._retry_policy.record_response()
        return response


def close_channel(channel: grpc.Channel) -> None:
    """Closes `channel` off the main thread: after an interrupted close, its finalizer would block forever."""
    # At interpreter exit, closing would wait for gRPC's stopped threads, and modules such as `queue` may be cleared.
    if sys.is_finalizing():
        return
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def close_and_notify() -> None:
        try:
            channel.close()
        finally:
            finished.put(None)

    if threading.get_ident() != threading.main_thread().ident:
        channel.close()
    else:
        _thread.start_new_thread(close_and_notify, ())
        finished.get()
