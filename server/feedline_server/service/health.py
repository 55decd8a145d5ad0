"""/healthz, /readyz and /metrics over plain HTTP. They expose no data, so they may listen on any address."""

import asyncio
import socket
import socketserver
import threading
from http import HTTPStatus
from typing import Any

from prometheus_client import REGISTRY, MetricsHandler

from feedline.errors import FailedPreconditionError, InvalidArgumentError
from feedline_server.service import metrics

#: An event loop that runs no callback for this long is considered hung.
_LIVENESS_TIMEOUT_SECONDS = 10


class HealthServer(socketserver.ThreadingTCPServer):
    """It has its own threads, so it reports the server as alive, but not ready, during a long startup."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, address: str) -> None:
        host, colon, port = address.rpartition(":")
        if not (host and colon and port.isdecimal() and int(port) <= 65535):
            raise InvalidArgumentError(f"--probe-listen is {address!r}; it must be HOST:PORT")
        bind_host = host.strip("[]")
        if bind_host in ("0.0.0.0", "::"):  # As in gRPC, either wildcard means both address families.
            bind_host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        self.address_family = socket.AF_INET6 if ":" in bind_host else socket.AF_INET
        try:
            super().__init__((bind_host, int(port)), _HealthRequestHandler)
        except OSError as error:
            raise FailedPreconditionError(
                f"cannot listen on {address}: {error.strerror}; give another with --probe-listen"
            ) from None
        self.address = f"{host}:{self.server_address[1]}"
        #: The event loop while it serves calls. None during startup and shutdown.
        self.serving_loop: asyncio.AbstractEventLoop | None = None
        #: It is false while none of the server's workers is running.
        self.can_serve_calls = True
        self.metrics_registry = REGISTRY
        threading.Thread(target=self.serve_forever, args=(0.1,), name="health", daemon=True).start()

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        super().server_bind()

    def is_alive(self) -> bool:
        if (loop := self.serving_loop) is None:
            return True
        has_responded = threading.Event()
        loop.call_soon_threadsafe(has_responded.set)
        return has_responded.wait(_LIVENESS_TIMEOUT_SECONDS)

    def is_ready(self) -> bool:
        return self.serving_loop is not None and self.can_serve_calls

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Suppresses the traceback for a client that disconnects early."""


class _HealthRequestHandler(MetricsHandler):
    server: HealthServer
    timeout = 5

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            metrics.run_scrape_hooks()
            self.registry = self.server.metrics_registry
            super().do_GET()
        elif path in ("/healthz", "/readyz"):
            is_healthy = self.server.is_alive() and (path == "/healthz" or self.server.is_ready())
            self._send_status(HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE)
        else:
            self._send_status(HTTPStatus.NOT_FOUND)

    def _send_status(self, status: HTTPStatus) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"{status.phrase}\n".encode())
