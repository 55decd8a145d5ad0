"""Binds the servicer to gRPC. Each call gets its own task group, and its exception becomes a status."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from feedline._transport.calls import SERVICE
from feedline.errors import SERVICE_ERROR_TRAILER, FeedlineError
from feedline_server.common.logs import log_event
from feedline_server.runtime.task_context import TaskGroup
from feedline_server.service import metrics
from feedline_server.service.statuses import get_status_code, get_status_message, is_retryable

log = logging.getLogger(__name__)

type RpcMethod = Callable[[Any, Any], Awaitable[Any]]

#: gRPC replaces a status whose text is too long, and counts a non-ASCII byte three times.
_MAX_STATUS_BYTES = 2000
_MAX_NAME_LENGTH = 200


def create_rpc_handler(servicer: object) -> grpc.GenericRpcHandler:
    """`servicer` has a method for each call of the service."""
    handlers: dict[str, Any] = {}
    for method in SERVICE.methods:
        handle_call = wrap_method(getattr(servicer, method.name))
        parse_request = GetMessageClass(method.input_type).FromString
        if method.server_streaming:  # A stream's transport serializes its messages.
            handlers[method.name] = grpc.unary_stream_rpc_method_handler(handle_call, parse_request)
        else:
            serialize_response = GetMessageClass(method.output_type).SerializeToString
            handlers[method.name] = grpc.unary_unary_rpc_method_handler(handle_call, parse_request, serialize_response)
    return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)


def wrap_method(method: RpcMethod) -> RpcMethod:
    async def handle_call(request: Any, context: Any) -> Any:
        task_group, code = TaskGroup(getattr(request, "name", "")[:_MAX_NAME_LENGTH]), grpc.StatusCode.CANCELLED
        with task_group.activate():
            try:
                response = await method(request, context)
                code = grpc.StatusCode.OK
                return response
            except Exception as error:
                code, message = get_status_code(error), get_status_message(error)
                trailers = () if is_retryable(error) else ((SERVICE_ERROR_TRAILER, "1"),)
                log_unexpected_error(method.__name__, error)
                # The message may quote a value from the data, so it is not logged.
                log_event(log, "call_failed", method=method.__name__, code=code.name, node=getattr(error, "node", None))
            finally:
                task_group.cancel()
                metrics.CALLS.labels(method.__name__, code.name).inc()
        await context.abort(code, _truncate_message(message), trailers)

    return handle_call


def log_unexpected_error(method_name: str, error: Exception) -> None:
    if get_status_code(error) is grpc.StatusCode.INTERNAL and not isinstance(error, FeedlineError):
        log.error("%s failed", method_name, exc_info=error)


def _truncate_message(message: str) -> str:
    """Removes the middle of a long message. Its start names the node, and its end the remedy."""
    data, half_size = message.encode(errors="backslashreplace"), _MAX_STATUS_BYTES // 2
    if len(data) > _MAX_STATUS_BYTES:
        data = data[:half_size] + b" ... " + data[-half_size:]
    return data.decode(errors="ignore")
