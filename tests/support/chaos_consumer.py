"""A consumer for the chaos test: it reads, commits and logs each event, until it is killed."""

import json
import os
import signal
import sys
import time
import traceback
import zlib

import feedline as fl


def compute_batch_digest(batch):
    return zlib.crc32(batch["id"].tobytes() + batch["payload"].tobytes())


class InterruptHandler:
    """Turns SIGINT into KeyboardInterrupt only inside Feedline's code, so that the journal stays exact."""

    def __init__(self, log_event):
        self._log_event, self._is_armed = log_event, False
        signal.signal(signal.SIGINT, self._handle_signal)

    def call_until_complete(self, function, *arguments):
        while True:
            try:
                self._is_armed = True
                return function(*arguments)
            except KeyboardInterrupt:
                self._log_event("interrupted", 0)
            finally:
                self._is_armed = False

    def _handle_signal(self, signal_number, frame):
        modules = (caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame))
        if any(module.startswith("feedline.") for module in modules) and self._is_armed:
            self._is_armed = False
            raise KeyboardInterrupt


def main(address, dataset, journal, client_options):
    descriptor = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def log_event(*fields):
        os.write(descriptor, " ".join(map(str, fields)).encode() + b"\n")

    def open_stream(state=None):
        while time.monotonic() < deadline:
            try:
                return client.stream(dataset, consumer="job", state=state)
            except fl.ResourceExhaustedError:  # The store is full, so it cannot issue a fencing token.
                pass
            except fl.FailedPreconditionError as error:
                log_rejection(error)
            time.sleep(0.05)
        raise TimeoutError

    def log_rejection(error):
        assert "payload.npy" in str(error), error
        log_event("rejected", 0)

    interrupts, deadline = InterruptHandler(log_event), time.monotonic() + 1500
    client = fl.Client(address, keepalive=1, connect_timeout=120, reconnect_timeout=120, **json.loads(client_options))
    stream, step = open_stream(), 0
    log_event("open", stream.state_dict()["row"])
    while time.monotonic() < deadline:
        try:
            batch = interrupts.call_until_complete(next, stream)
        except fl.FailedPreconditionError as error:
            log_rejection(error)
            stream = open_stream(stream.state_dict())
            continue
        row = stream.state_dict()["row"]
        log_event("got", row, compute_batch_digest(batch))
        time.sleep(0.004)
        if (step := step + 1) % 2 == 0:
            log_event("committing", row)
            try:
                interrupts.call_until_complete(stream.commit)
                log_event("committed", row)
            except fl.ResourceExhaustedError:
                log_event("refused", row)


if __name__ == "__main__":
    main(*sys.argv[1:])
