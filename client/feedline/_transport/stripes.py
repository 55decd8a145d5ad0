"""Spreads one stream over several bulk connections, since one thread can copy only so much from a socket.

Each connection is a whole Read call for every n-th run of steps, so it may reach another replica than the others.
"""

import queue
import sys
import threading
from collections.abc import Sequence

from feedline._transport.bulk import HEARTBEAT_SECONDS, BulkCall, BulkResponse
from feedline.v1.service_pb2 import ReadRequest
from feedline.v1.transports_pb2 import Stripe

#: A stream is striped once it has received this much without waiting for its consumer.
MIN_UNTHROTTLED_BYTES = 256 << 20
_MAX_QUEUED_FRAMES = 2


class StripesRefusedError(Exception):
    """A server has ignored its stripe. The stream continues in a new call, on one connection."""


class StripedCall:
    """Has the interface of a BulkCall, and returns the frames of all its calls in the stream's order."""

    def __init__(self, calls: Sequence[BulkCall], step_count: int) -> None:
        self._stripes, self._step_count = [_StripeReceiver(call) for call in calls], step_count
        self._received_step_count = 0

    def send_request(self, request: bytes) -> None:
        """Also receives each call's Opened, so `request` must be one that reconnects."""
        for index, stripe in enumerate(self._stripes):
            fields = Stripe(index=index, stripe_count=len(self._stripes), step_count=self._step_count)
            stripe.call.send_request(request + ReadRequest(stripe=fields).SerializeToString())
        for stripe in self._stripes:
            if not stripe.call.receive_response().message.opened.allows_stripes:
                raise StripesRefusedError
            stripe.start()

    def receive_response(self) -> BulkResponse:
        stripe = self._stripes[self._received_step_count // self._step_count % len(self._stripes)]
        response = stripe.pop_response()
        self._received_step_count += response.message.frame.elements
        return response

    def send_heartbeat(self) -> None:
        """Does nothing: each stripe's thread sends its own."""

    def cancel(self) -> None:
        for stripe in self._stripes:
            stripe.cancel()

    def close(self) -> None:
        self.cancel()
        for stripe in self._stripes:
            if stripe.is_alive():
                stripe.join()
            stripe.call.close()


class _StripeReceiver(threading.Thread):
    def __init__(self, call: BulkCall) -> None:
        super().__init__(name="feedline-stripe", daemon=True)
        self.call = call
        self._responses: queue.SimpleQueue[BulkResponse | Exception] = queue.SimpleQueue()
        self._credits = threading.Semaphore(_MAX_QUEUED_FRAMES)

    def run(self) -> None:
        try:
            while True:  # It ends with the error of a closed connection.
                if self._credits.acquire(timeout=HEARTBEAT_SECONDS):
                    self._responses.put(self.call.receive_response())
                else:
                    self.call.send_heartbeat()
        except Exception as error:
            self._responses.put(error.with_traceback(None))

    def pop_response(self) -> BulkResponse:
        if isinstance(response := self._responses.get(), Exception):
            raise response
        self._credits.release()
        return response

    def cancel(self) -> None:
        self.call.cancel()
        self._credits.release(sys.maxsize)
