"""Bearer tokens: who may make which call. The files are read for each call, so a change takes effect immediately."""

import codecs
import enum
import hashlib
import hmac
import logging
import re
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from feedline._transport.calls import SERVICE
from feedline._transport.credentials import read_tokens
from feedline.errors import (
    SERVICE_ERROR_TRAILER,
    FeedlineError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnauthenticatedError,
)
from feedline_server.common.settings import Settings
from feedline_server.service.tls import get_client_subject
from feedline_server.store.ownership import ANONYMOUS, Credential

log = logging.getLogger(__name__)

Metadata = Iterable[tuple[str, str | bytes]]

#: The calls that a trainer needs. Any other call, including one that is added later, requires an admin token.
_READER_METHODS = {
    "GetDataset",
    "ListDatasets",
    "Read",
    "GetTransports",
    "Peek",
    "GetProvenance",
    "GetProgress",
    "ListStreams",
    "CommitSnapshot",
    "GetSnapshot",
    "ListSnapshots",
    "MigrateState",
}


class Role(enum.IntEnum):
    NONE = 0
    READER = 1
    ADMIN = 2


class _TokenFile:
    def __init__(self, flag: str, path: str) -> None:
        self._path, self._last_error = path, ""
        try:
            read_tokens(Path(path))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{flag}: {error}") from None

    def contains_token(self, token: bytes) -> bool:
        """Compares digests, so the duration reveals neither a token's length nor which token matched."""
        digest = hashlib.sha256(token).digest()
        valid_digests = [hashlib.sha256(valid_token.encode()).digest() for valid_token in self._read_tokens()]
        return sum(hmac.compare_digest(digest, valid_digest) for valid_digest in valid_digests) > 0

    def is_only_token(self, token: bytes) -> bool:
        return self.contains_token(token) and len(set(self._read_tokens())) == 1

    def get_replaced_tokens(self, token: bytes) -> list[bytes]:
        """Returns the tokens of the `# replaces OLD_TOKEN` lines between `token` and the token before it."""
        try:
            lines = Path(self._path).read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
        except OSError:
            return []
        replaced: list[bytes] = []
        for line in map(bytes.strip, lines):
            if match := re.fullmatch(rb"#\s*replaces\s+(\S+)", line):
                replaced.append(match[1])
            elif line and not line.startswith(b"#"):
                if hmac.compare_digest(line, token):
                    return replaced
                replaced = []
        return []

    def _read_tokens(self) -> list[str]:
        try:
            tokens, self._last_error = read_tokens(Path(self._path)), ""
        except InvalidArgumentError as error:
            if self._last_error != str(error):
                log.warning("%s; none of its tokens is accepted until that is fixed", error)
            tokens, self._last_error = [], str(error)
        return tokens


class TokenAuthenticator(grpc.aio.ServerInterceptor):
    """Rejects an unauthorized call before its request is read."""

    def __init__(self, settings: Settings) -> None:
        flags_by_role = {
            Role.ADMIN: ("--admin-token-file", settings.admin_token_file),
            Role.READER: ("--token-file", settings.token_file),
        }
        self._files = {role: _TokenFile(flag, path) for role, (flag, path) in flags_by_role.items() if path}
        self.is_enabled = bool(self._files)

    def get_role(self, metadata: Metadata) -> Role:
        if not self.is_enabled:
            return Role.ADMIN
        token = _get_bearer_token(metadata)
        return max([role for role, file in self._files.items() if file.contains_token(token)], default=Role.NONE)

    def get_credential(self, context: Any) -> Credential:
        """Returns the caller's token or, on a server without tokens, the subject of its client certificate."""
        if not self.is_enabled:
            subject = get_client_subject(context)
            return Credential((subject,)) if subject else ANONYMOUS
        token = _get_bearer_token(metadata := context.invocation_metadata())
        if (role := self.get_role(metadata)) is not Role.READER:
            return Credential((token,), is_admin=role is Role.ADMIN)
        file = self._files[Role.READER]
        return Credential((token, *file.get_replaced_tokens(token)), is_only_token=file.is_only_token(token))

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None:  # The status stays UNIMPLEMENTED, which makes grpcurl try the older reflection service.
            return None
        error = self.find_access_error(handler_call_details.method, handler_call_details.invocation_metadata or ())
        return _create_rejecting_handler(error) if error else handler

    def find_access_error(self, method_path: str, metadata: Metadata) -> FeedlineError | None:
        """Returns the error that rejects a call of "/SERVICE/METHOD", or None if the call is authorized."""
        service, _, method = method_path.removeprefix("/").partition("/")
        role = self.get_role(metadata)
        if role is Role.NONE:
            problem = (
                "the token is not one of the server's" if _get_bearer_token(metadata) else "the server needs a token"
            )
            remedy = "give token_file= or token= (--token-file), or the header `authorization: Bearer TOKEN`"
            return UnauthenticatedError(f"{problem}; {remedy}")
        if role is Role.READER and not _is_allowed_for_readers(service, method):
            return PermissionDeniedError(
                f"{method} requires a token from the server's --admin-token-file, but this token is read-only"
            )
        return None


def _is_allowed_for_readers(service: str, method: str) -> bool:
    if service == SERVICE.full_name:
        return method in _READER_METHODS
    return service in (health.SERVICE_NAME, reflection.SERVICE_NAME)


def get_authorization(metadata: Metadata) -> str:
    return next((str(value) for key, value in metadata if key == "authorization"), "")


def _get_bearer_token(metadata: Metadata) -> bytes:
    scheme, _, token = get_authorization(metadata).partition(" ")
    return token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def _create_rejecting_handler(error: FeedlineError) -> Any:
    async def reject_call(requests: Any, context: Any) -> None:
        await context.abort(error.code, str(error), ((SERVICE_ERROR_TRAILER, "1"),))

    return grpc.stream_stream_rpc_method_handler(reject_call)
