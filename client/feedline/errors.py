"""Feedline's errors. The server raises the same classes that the client does."""

from typing import Any

import grpc

#: The trailing metadata key that distinguishes an error raised by the service from a transport failure.
SERVICE_ERROR_TRAILER = "feedline-error"


class FeedlineError(Exception):
    """The base class of all Feedline errors. `code` is the gRPC status code."""

    code: grpc.StatusCode = grpc.StatusCode.UNKNOWN
    node: str | None = None

    def __str__(self) -> str:
        message = super().__str__()
        return f"{self.node}: {message}" if self.node else message

    def __reduce__(self) -> tuple[Any, ...]:
        return create_error, (self.code, str(self))


class InvalidArgumentError(FeedlineError, ValueError):
    """A spec, an argument or a value in the data is invalid."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class NotFoundError(FeedlineError):
    """The dataset, version, snapshot, file or table does not exist."""

    code = grpc.StatusCode.NOT_FOUND


class AlreadyExistsError(FeedlineError):
    """A different dataset already has the name."""

    code = grpc.StatusCode.ALREADY_EXISTS


class PermissionDeniedError(FeedlineError):
    """The server's flags do not permit the operation, or the token is read-only."""

    code = grpc.StatusCode.PERMISSION_DENIED


class UnauthenticatedError(FeedlineError):
    """The server requires a token, and the token is missing or invalid."""

    code = grpc.StatusCode.UNAUTHENTICATED


class FailedPreconditionError(FeedlineError):
    """The spec or the data differs from what a position or a dataset was created from."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class ResourceExhaustedError(FeedlineError):
    """A limit was reached. The message names its flag."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class DataLossError(FeedlineError):
    """A file or a state is corrupt."""

    code = grpc.StatusCode.DATA_LOSS


class FencedError(FeedlineError):
    """A stream opened later has committed under the same consumer name."""

    code = grpc.StatusCode.ABORTED


class UnavailableError(FeedlineError):
    """The server, or a storage system that it reads, could not be reached before the timeout."""

    code = grpc.StatusCode.UNAVAILABLE


_ERROR_TYPES_BY_CODE = {error_type.code: error_type for error_type in FeedlineError.__subclasses__()}


def create_error(code: grpc.StatusCode, message: str) -> FeedlineError:
    """Returns an error of the class that corresponds to the gRPC status `code`."""
    error = _ERROR_TYPES_BY_CODE.get(code, FeedlineError)(message)
    error.code = code
    return error
