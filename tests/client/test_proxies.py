"""A proxy's responses: a transient failure is retried, and a permanent one raises an error that names its cause."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import pytest
from grpc import StatusCode

import feedline as fl
from support.http_proxies import DeadlineProxy, RejectingProxy, encode_grpc_status, encode_http_response, encode_reset
from support.servers import wait_until

#: 40 MB, which is more than the flow control window and the client's queue hold.
BATCH_SIZE, BATCH_COUNT, FIRST_VALUE = 10_000, 500, 2**40
FIRST_VALUES = list(range(FIRST_VALUE, FIRST_VALUE + BATCH_SIZE * BATCH_COUNT, BATCH_SIZE))


@pytest.fixture
def proxy(client):
    client.create("ds", fl.range(FIRST_VALUE, FIRST_VALUE + BATCH_SIZE * BATCH_COUNT).batch(BATCH_SIZE))
    with closing(RejectingProxy(client.address)) as proxy:
        yield proxy


def collect_first_values(batches):
    return [int(batch["value"][0]) for batch in batches]


PERMANENT_RESPONSES = {
    "413": (encode_http_response(413), fl.ResourceExhaustedError, "too large.*client_max_body_size"),
    "413 as gRPC": (encode_grpc_status(StatusCode.UNKNOWN, "Payload Too Large"), fl.ResourceExhaustedError, "proxy"),
    "431": (encode_http_response(431), fl.ResourceExhaustedError, "too large"),
    "401": (encode_http_response(401), fl.UnauthenticatedError, "proxy.*401"),
    "403": (encode_http_response(403), fl.PermissionDeniedError, "proxy.*403"),
    **{
        str(status): (encode_http_response(status), fl.UnavailableError, f"HTTP status {status}.*grpc_pass")
        for status in (302, 400, 404, 405, 415, 501)
    },
}


@pytest.mark.parametrize("name", PERMANENT_RESPONSES)
def test_permanent_rejection_is_not_retried(proxy, name):
    response, error_class, message = PERMANENT_RESPONSES[name]
    proxy.reject_calls(response)
    with fl.Client(proxy.address, connect_timeout=60) as client:
        for call in (client.describe, client.stream):
            with pytest.raises(error_class, match=message):
                call("ds")
    assert proxy.call_count == 2


TRANSIENT_RESPONSES = {
    **{str(status): encode_http_response(status) for status in (404, 408, 429, 500, 502, 503, 504, 524)},
    **{code.name: encode_grpc_status(code) for code in (StatusCode.DEADLINE_EXCEEDED, StatusCode.RESOURCE_EXHAUSTED)},
    "no route": encode_grpc_status(StatusCode.UNIMPLEMENTED),
    **{f"RST_STREAM {error_code}": encode_reset(error_code) for error_code in (0, 1, 2, 7, 8, 11)},
}


@pytest.mark.parametrize("name", TRANSIENT_RESPONSES)
def test_stream_and_commit_recover_from_transient_rejection(proxy, name):
    with fl.Client(proxy.address) as client, ThreadPoolExecutor(1) as pool:
        stream = client.stream("ds", consumer="job")
        values = collect_first_values(islice(stream, 3))
        proxy.reject_calls(TRANSIENT_RESPONSES[name])
        for task in (stream.commit, lambda: values.extend(collect_first_values(stream))):
            proxy.call_count, future = 0, pool.submit(task)
            wait_until(lambda future=future: proxy.call_count >= 2 or future.done())
            proxy.forward_calls()
            future.result()
            proxy.reject_calls(TRANSIENT_RESPONSES[name])
    assert values == FIRST_VALUES


def test_commit_fails_on_ok_status_without_response(proxy):
    with fl.Client(proxy.address) as client:
        stream = client.stream("ds", consumer="job")
        proxy.reject_calls(encode_grpc_status(StatusCode.OK))
        with pytest.raises(fl.UnavailableError, match="no response"):
            stream.commit()


def test_stream_resumes_after_proxy_deadline(proxy):
    with (
        closing(DeadlineProxy(proxy.address, message_limit=12)) as deadline_proxy,
        fl.Client(deadline_proxy.address) as client,
    ):
        assert collect_first_values(client.stream("ds")) == FIRST_VALUES
    assert deadline_proxy.timeout_count > 0


def test_stream_fails_if_deadline_precedes_every_frame(proxy):
    with (
        closing(DeadlineProxy(proxy.address, message_limit=1)) as deadline_proxy,
        fl.Client(deadline_proxy.address, reconnect_timeout=0.2) as client,
        pytest.raises(fl.UnavailableError, match=r"timed out before any data.*grpc_read_timeout"),
    ):
        next(client.stream("ds"))
