"""The thread that receives a stream's next frames while the caller processes the current one.

Each call uses the first available transport: shared memory, a bulk connection, or gRPC alone.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from feedline._stream.receiver import DecodedFrame, Receiver, StreamEvent
from feedline._transport import bulk, calls, idle_channels, shared_memory, stripes
from feedline._transport.call_thread import CallThread
from feedline._transport.connection import Connection
from feedline._transport.flow_control import MIN_WINDOW_BYTES
from feedline.v1 import service_pb2 as pb
from feedline.v1.transports_pb2 import TransportOffer

_PING_CALL = calls.get_activity(False, "none")
_MAX_QUEUED_EVENTS = 2
#: The fields of a ReadRequest by which a server chooses its worker.
_ROUTE_FIELDS = ("name", "version", "consumer", "world_size")
#: After this many bulk connections have broken without a frame between them, the stream tries gRPC.
_MAX_BROKEN_CONNECTIONS = 2

type _BulkCall = bulk.BulkCall | stripes.StripedCall


class Fetcher(CallThread[StreamEvent]):
    """Receives one stream. It holds no reference to the Stream object, so that can be garbage-collected."""

    def __init__(self, connection: Connection, get_channel: Callable[[int], Any], request: pb.ReadRequest) -> None:
        super().__init__("feedline-stream", connection, get_channel)
        self._receiver = Receiver(request)
        self._route_fields = {name: getattr(request, name) for name in _ROUTE_FIELDS}
        self._may_share_memory = connection.shared_memory and shared_memory.IS_SUPPORTED
        self._broken_connection_count = 0
        self._may_stripe = True
        #: If it is not 0, the next call is striped, in turns of this many steps.
        self._stripe_step_count = 0
        #: What has arrived since the queue was last full.
        self._unthrottled_bytes = 0
        self._has_finished = threading.Event()
        # Makes the thread check the queue's size again. Unlike a Condition, it is safe in a finalizer.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def has_event(self) -> bool:
        """If the consumer has to wait, the server may itself be waiting for the slots that it has released."""
        if not (has_event := super().has_event()) and (control_channel := self._receiver.control_channel):
            control_channel.report_released_slots()
        return has_event

    def peek_event(self) -> StreamEvent | BaseException:
        self.has_event()
        return super().peek_event()

    def acknowledge_event(self) -> None:
        self._wake_thread()
        super().acknowledge_event()

    def cancel(self) -> None:
        super().cancel()
        self._wake_thread()
        if self._receiver.control_channel is not None:
            idle_channels.expect_channel(self._has_finished)

    def _wake_thread(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def _attempt_call(self) -> pb.End | None:
        self._receiver.control_channel = None
        stripe_step_count, self._stripe_step_count, self._unthrottled_bytes = self._stripe_step_count, 0, 0
        window_bytes = MIN_WINDOW_BYTES
        if socket_path := self._connection.socket_path:
            self._connect_control_channel(socket_path + shared_memory.CONTROL_SOCKET_SUFFIX)
        else:
            measured_bytes = self._connection.flow_control_window.get_size(lambda: self._make_call(_PING_CALL))
            if bulk_call := self._connect_offered_transport(stripe_step_count):
                return self._read_bulk(bulk_call)
            if self._receiver.control_channel is None:  # Otherwise the call must reach the server that made the offer.
                window_bytes = measured_bytes
        method = self._get_channel(window_bytes).unary_stream(calls.READ_METHOD_PATH)
        self._start_call(method, self._receiver.prepare_request())
        try:
            return self._publish_events(map(self._receiver.receive_message, self._call))
        except shared_memory.SlotMappingError:
            self._may_share_memory = False
            self._cancel_call()
            return None

    def _connect_offered_transport(self, stripe_step_count: int) -> _BulkCall | None:
        """Connects the receiver's control channel if possible. Otherwise it returns a bulk call if possible."""
        connection = self._connection
        may_use_bulk = bulk.is_bulk_allowed(connection) and self._broken_connection_count < _MAX_BROKEN_CONNECTIONS
        if connection.host_and_port is None or not (may_use_bulk or self._may_share_memory):
            return None
        host, port = connection.host_and_port
        challenge, start_time = os.urandom(bulk.CHALLENGE_BYTES), time.monotonic()
        offer = self._request_offer(port, challenge)
        if offer.control_socket and self._connect_control_channel("\0" + offer.control_socket):
            return None
        if not (offer.bulk_port and may_use_bulk):
            return None
        arguments = connection, host, offer, challenge, time.monotonic() - start_time
        if (first_call := bulk.connect_bulk(*arguments)) and stripe_step_count:
            if second_call := bulk.connect_bulk(*arguments):
                return stripes.StripedCall([first_call, second_call], stripe_step_count)
            self._may_stripe = False
        return first_call

    def _request_offer(self, port: int, challenge: bytes) -> TransportOffer:
        call: calls.UnaryCall[TransportOffer]
        call = calls.build_call(
            "GetTransports", lambda offer: offer, port=port, challenge=challenge, **self._route_fields
        )
        try:
            return self._make_call(call)
        except grpc.RpcError as error:
            # The server is of an earlier release, or a proxy forwards only the methods that it knows.
            if error.code() not in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.PERMISSION_DENIED):
                raise
            error.__traceback__ = None
            return TransportOffer()

    def _connect_control_channel(self, address: str) -> bool:
        if self._may_share_memory:
            with contextlib.suppress(OSError):
                previous_channel = idle_channels.take_channel(address)
                self._receiver.control_channel = shared_memory.ControlChannel(address, previous_channel)
        return self._receiver.control_channel is not None

    def _read_bulk(self, bulk_call: _BulkCall) -> pb.End | None:
        with contextlib.closing(bulk_call):
            self._call = bulk_call
            try:
                if not self._cancelled:
                    bulk_call.send_request(self._receiver.prepare_request())
                return self._publish_events(self._receive_bulk_events(bulk_call), bulk_call)
            except stripes.StripesRefusedError:
                self._may_stripe = False
                return None
            except bulk.BrokenConnectionError:
                self._broken_connection_count += 1
                raise

    def _receive_bulk_events(self, bulk_call: _BulkCall) -> Iterator[StreamEvent | None]:
        """Ends if one connection limits the stream, so that the next call is striped."""
        while not self._stripe_step_count:
            response, data = bulk_call.receive_response()
            self._unthrottled_bytes += len(data)
            may_stripe = self._may_stripe and self._receiver.allows_stripes and isinstance(bulk_call, bulk.BulkCall)
            if may_stripe and self._unthrottled_bytes >= stripes.MIN_UNTHROTTLED_BYTES:
                self._stripe_step_count = response.frame.elements
            yield self._receiver.receive_response(response, data)
            del data

    def _publish_events(
        self, events: Iterator[StreamEvent | None], bulk_call: _BulkCall | None = None
    ) -> pb.End | None:
        """`events` has one item for each message. Returns None if they end before the stream does."""
        while not self._cancelled:
            try:
                event = next(events)
            except StopIteration:
                break
            self._retry_policy.record_response(is_progress=event is not None)
            if isinstance(event, pb.End):
                return event
            if event is not None:
                if isinstance(event, DecodedFrame):
                    self._broken_connection_count = 0
                self._publish_event(event)
                del event
                self._wait_for_consumer(bulk_call)
        return None

    def _wait_for_consumer(self, bulk_call: _BulkCall | None) -> None:
        while self._events.qsize() >= _MAX_QUEUED_EVENTS and not self._cancelled:
            self._unthrottled_bytes = 0
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=bulk.HEARTBEAT_SECONDS if bulk_call else None)
            if bulk_call:
                bulk_call.send_heartbeat()

    def _release_resources(self) -> None:
        super()._release_resources()
        if (control_channel := self._receiver.control_channel) is not None:
            if control_channel.has_slots:
                idle_channels.keep_channel(control_channel)
            self._receiver.control_channel = None
        self._has_finished.set()

    def _make_call[T](self, call: calls.UnaryCall[T]) -> T:
        """Makes a unary call that can be cancelled like a Read."""
        self._start_call(self._get_channel(MIN_WINDOW_BYTES).unary_stream(call.path), call.request)
        return call.parse(b"".join(self._call))
