"""Maps the exception that ends a call to its gRPC status."""

import grpc

from feedline.errors import FeedlineError


class RetryableError(Exception):
    """Ends a call with a status that makes the client retry it, on this server or on another replica."""


def get_status_code(error: BaseException | None) -> grpc.StatusCode:
    match error:
        case None:
            return grpc.StatusCode.OK
        case FeedlineError():
            return error.code
        case RetryableError() | grpc.aio.BaseError():  # The second is a write to a connection that has just closed.
            return grpc.StatusCode.UNAVAILABLE
        case MemoryError():
            return grpc.StatusCode.RESOURCE_EXHAUSTED
        case Exception():
            return grpc.StatusCode.INTERNAL
    return grpc.StatusCode.CANCELLED


def get_status_message(error: Exception) -> str:
    match error:
        case FeedlineError() | RetryableError():
            return str(error)
        case grpc.aio.BaseError():
            return "the server is stopping"
        case MemoryError():
            return "the server is out of memory"
    return f"{type(error).__name__} in the server; its log has the details"


def is_retryable(error: Exception) -> bool:
    return isinstance(error, RetryableError | grpc.aio.BaseError)
