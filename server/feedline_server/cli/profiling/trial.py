"""Reads a stream for a bounded time, even if no element ever arrives."""

import threading
import time
import uuid
from collections.abc import Callable

from feedline import Client, Stream
from feedline._stream.receiver import build_read_request
from feedline._transport import calls
from feedline._wire.activity import Activity
from feedline._wire.info import DatasetInfo
from feedline._wire.values import Element

_POLL_INTERVAL_SECONDS = 0.25

#: Called periodically with the trial, and with the server's report on its stream and on long-running tasks.
ProgressCallback = Callable[["Trial", Activity], None]


class Trial:
    """A stream without a consumer, so it commits nothing and affects no job. `seconds` counts from its opening."""

    def __init__(self, client: Client, info: DatasetInfo, seconds: float, epoch: int, limit: int | None = None) -> None:
        self.info, self.max_seconds, self.limit, self._client = info, seconds, limit, client
        self._request = build_read_request(info.name, {"version": info.version, "epoch": epoch})
        self._request.tag = uuid.uuid4().hex
        if limit is not None:
            self._request.limit = limit
        self.element_count = 0
        #: Whether the stream reached the end of the epoch.
        self.is_complete = False
        #: This process's CPU time during the trial.
        self.cpu_seconds = 0.0
        self._stream: Stream | None = None
        self._open_time = self._end_time = self._start_cpu_time = 0.0
        self._error: Exception | None = None

    @property
    def seconds(self) -> float:
        return self._open_time and (self._end_time or time.monotonic()) - self._open_time

    def run(self, on_progress: ProgressCallback, on_element: Callable[[Element], bool] | None = None) -> Activity:
        """Reads the stream, and returns the server's final report on it, with node metrics.

        The trial ends early if `on_element` returns False, or at Ctrl-C once the stream has opened.
        """
        reader = threading.Thread(target=self._read_stream, args=(on_element,), name="trial", daemon=True)
        reader.start()
        try:
            while reader.is_alive() and self.seconds < self.max_seconds:
                reader.join(
                    min(_POLL_INTERVAL_SECONDS, self.max_seconds - self.seconds)
                    if self._open_time
                    else _POLL_INTERVAL_SECONDS
                )
                on_progress(self, self._get_activity(nodes=False))
        except KeyboardInterrupt:
            if self._stream is None:
                raise
        if self._error is not None:
            raise self._error
        assert self._stream is not None
        self._end_time = self._end_time or time.monotonic()
        self._stream.close()
        reader.join()
        return self._get_activity(nodes=True)

    def _get_activity(self, nodes: bool) -> Activity:
        return self._client.call(calls.get_activity(nodes, self._request.tag))

    def _read_stream(self, on_element: Callable[[Element], bool] | None) -> None:
        try:
            self._stream = Stream(self._client, self._request)
            self._start_cpu_time, self._open_time = time.process_time(), time.monotonic()
            for element in self._stream:
                self.element_count += 1
                if self._end_time or (on_element and not on_element(element)):
                    return
            self.is_complete = not self._end_time and self.element_count != self.limit
        except Exception as error:
            self._error = error
        finally:
            self._end_time = self._end_time or time.monotonic()
            self.cpu_seconds = time.process_time() - self._start_cpu_time
