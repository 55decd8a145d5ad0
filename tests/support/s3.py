"""An S3 server on loopback, in this process: moto, behind a layer that records requests and injects faults.

A server process needs `env=s3.env`.
"""

import functools
import http
import threading
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import pytest


class Request(NamedTuple):
    method: str
    path: str
    query: str
    range: str
    authorization: str

    @property
    def is_region_lookup(self):
        return self.method == "HEAD" and self.path.count("/") == 1


@dataclass
class _Fault:
    status: int | None
    times: int
    method: str
    path: str
    is_applied: bool
    then: Any


class S3:
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends
        from werkzeug.serving import WSGIRequestHandler, make_server

        class QuietRequestHandler(WSGIRequestHandler):
            def log(self, *arguments):
                pass

        self._app, self._backend = create_backend_app("s3"), s3_backends["123456789012"]["aws"]
        # S3 checks a condition and writes in one step; moto does so only if it has one request at a time.
        self._lock = threading.Lock()
        self.reset()
        self._server = make_server(
            "127.0.0.1", 0, self._handle_request, threaded=True, request_handler=QuietRequestHandler
        )
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_REGION": "us-east-1",
            "NO_PROXY": "127.0.0.1",
        }

    def reset(self):
        self.requests, self._faults = [], []
        #: Request headers to drop, as a service that does not know them would.
        self.ignored = ()
        #: Called with each request before it is answered, on that request's own thread.
        self.watch = lambda request: None
        #: Called with each request. It may return a status and a dict of headers, which are sent in place of moto's.
        self.intercept = lambda request: None

    def bucket(self):
        """The URL of a new, empty bucket."""
        name = f"b{uuid.uuid4().hex}"
        self._backend.create_bucket(name, "us-east-1")
        return f"s3://{name}"

    def put(self, url, data, public=False):
        from moto.s3.models import get_canned_acl

        with self._lock:
            stored = self._backend.put_object(*url.split("/", 3)[2:], data, disable_notification=True)
            if public:
                stored.set_acl(get_canned_acl("public-read"))

    def exists(self, url):
        with self._lock:
            return self._backend.get_object(*url.split("/", 3)[2:]) is not None

    def delete(self, url):
        with self._lock:
            self._backend.delete_object(*url.split("/", 3)[2:])

    def fail(self, status, times=1, method="", path="", is_applied=False, then=None):
        """Answers the next requests that have this method, and this in their path, with `status`.

        A status of None closes the connection in the middle of the body. With `is_applied` the request takes
        effect first. `then` is called before the response is sent.
        """
        self._faults.append(_Fault(status, times, method, path, is_applied or status is None, then))

    def _handle_request(self, environ, start_response):
        from werkzeug.test import run_wsgi_app

        request = Request(*(environ.get(name, "") for name in _FIELDS))
        for header in self.ignored:
            environ.pop("HTTP_" + header.upper().replace("-", "_"), None)
        self.watch(request)
        if response := self.intercept(request):
            return _send_empty_response(start_response, *response)
        if request.is_region_lookup:  # It is not recorded, and gets no faults.
            return _send_empty_response(start_response, 200, {"x-amz-bucket-region": "us-east-1"})
        with self._lock:
            self.requests.append(request)
            fault = next((fault for fault in self._faults if _matches_fault(fault, request)), None)
            if fault:
                fault.times -= 1
            if not fault or fault.is_applied:
                body, status, headers = run_wsgi_app(self._app, environ, buffered=True)
        if fault and fault.then:
            fault.then()
        if fault and fault.status:
            return _send_empty_response(start_response, fault.status, {})
        start_response(status, headers.to_wsgi_list())
        data = b"".join(body)
        return [data[: len(data) // 2] if fault else data]


_FIELDS = ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING", "HTTP_RANGE", "HTTP_AUTHORIZATION")


def _send_empty_response(start_response, status, headers):
    start_response(f"{status} {http.HTTPStatus(status).phrase}", [("Content-Length", "0"), *headers.items()])
    return []


def _matches_fault(fault, request):
    return fault.times > 0 and fault.method in ("", request.method) and fault.path in request.path


_get_s3_server = functools.cache(S3)


@pytest.fixture
def s3(monkeypatch):
    """The server, without faults, and this process's environment pointed at it."""
    server = _get_s3_server()
    server.reset()
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def bucket(s3):
    return s3.bucket()


@pytest.fixture
def quick_retries(monkeypatch):
    """Clients made in this process pause for milliseconds, not seconds."""
    from feedline_server.fs.bucket import RETRY_CONFIG

    delay = timedelta(milliseconds=5)
    monkeypatch.setitem(RETRY_CONFIG, "backoff", {"init_backoff": delay, "max_backoff": delay, "base": 2})
