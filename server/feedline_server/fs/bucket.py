"""A bucket in S3, Google Cloud Storage or Azure. Credentials and endpoints come from the environment."""

# mypy: disable-error-code="import-untyped"

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import grpc
import obstore.store
from botocore.exceptions import BotoCoreError, ClientError, ConnectionError, HTTPClientError
from google.auth.exceptions import GoogleAuthError
from obstore import exceptions

from feedline.errors import FeedlineError, InvalidArgumentError, PermissionDeniedError, UnavailableError, create_error
from feedline_server.fs.bucket_clients import BucketClients, create_clients
from feedline_server.fs.object_keys import UnsupportedKeyError, is_supported_key
from feedline_server.runtime.scheduler import blocking

#: Retries for about 30 s after a server error, throttling or a broken connection.
RETRY_CONFIG: Any = {
    "max_retries": 12,
    "retry_timeout": timedelta(seconds=90),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=10), "base": 3},
}
_LIBRARY_ERRORS = (exceptions.BaseError, BotoCoreError, ClientError, GoogleAuthError, OSError, ValueError)

#: A key, a size and an ETag. A directory has neither of the last two.
type ListedObject = tuple[str, int | None, str | None]


class Bucket:
    def __init__(self, url: str) -> None:
        self.url, self._name = url, url.partition("://")[2]
        self._clients: BucketClients | None = None
        self._lock = threading.Lock()

    @property
    def client(self) -> obstore.store.ObjectStore:
        return self._get_clients().object_store

    def _get_clients(self) -> BucketClients:
        with self._lock:
            if self._clients is None:
                try:
                    self._clients = create_clients(self.url, RETRY_CONFIG)
                except (exceptions.BaseError, ValueError) as error:
                    message = f"cannot use {self.url}: {_summarize_error(error)}; check the server's environment"
                    raise InvalidArgumentError(message) from None
            return self._clients

    @contextmanager
    def translate_errors(self, verb: str, key: str) -> Iterator[None]:
        """Converts the client libraries' exceptions to FeedlineError. `verb` and `key` appear in the message."""
        try:
            yield
        except FeedlineError:
            raise
        except _LIBRARY_ERRORS as error:
            translated = _translate_error(error, f"cannot {verb} {self.url}/{key}: {_summarize_error(error)}")
            clients = self._clients
            if isinstance(translated, UnavailableError) and clients and clients.is_region_assumed:
                self._clients = None  # The region may be the cause, so the next request looks it up again.
            raise translated from None

    def head_object(self, key: str) -> obstore.ObjectMeta | None:
        return self.read_if_exists(key, lambda: self.client.head(key))

    def read_if_exists[T](self, key: str, send_request: Callable[[], T]) -> T | None:
        """Returns the result of a HEAD or GET request for `key`, or None if there is no such object."""
        with self.translate_errors("read", key), blocking(), suppress(FileNotFoundError):
            try:
                return send_request()
            except exceptions.PermissionDeniedError:
                if not self._is_missing(key):
                    return send_request()  # The object may have been created since the first request.
        return None

    def _is_missing(self, key: str) -> bool:
        """S3 answers 403, not 404, for a missing key unless the caller may list the whole bucket.

        A role that is limited to `key/*` may list only that prefix, and for it `key` is a directory.
        """
        if get_s3_client := self._get_clients().get_s3_client:
            for prefix in (key, key + "/"):
                try:
                    page = get_s3_client().list_objects_v2(Bucket=self._name, Prefix=prefix, MaxKeys=1)
                    return all(entry["Key"] != key for entry in page.get("Contents", ()))
                except ClientError as error:
                    if _get_http_status(error) != 403:
                        raise
        return False

    def list_objects(self, prefix: str, recursive: bool) -> Iterator[ListedObject]:
        """Yields the objects under `prefix`: all if `recursive`, and otherwise one level and its directories.

        A key may be repeated or unsupported, and all objects under an unsupported prefix are included. obstore lists
        several times faster than botocore, but one unsupported key fails its whole listing.
        """
        with self.translate_errors("list", prefix):
            get_s3_client, previous_key = self._get_clients().get_s3_client, ""
            try:
                for key, size, etag in self._list_with_obstore(prefix, recursive):
                    # obstore strips a leading or trailing slash. If two keys become one, they are out of order.
                    if get_s3_client and (not key or (size and key <= previous_key)):
                        break
                    previous_key = key if size else previous_key
                    yield key, size, etag
                else:
                    return
            except (exceptions.InvalidPathError, ValueError) as error:
                if get_s3_client is None:
                    raise UnsupportedKeyError(
                        f"cannot list {self.url}/{prefix}, which has an unsupported key: {_summarize_error(error)}; "
                        "rename that object, or give the paths of the files to read"
                    ) from None
            yield from self._list_with_botocore(get_s3_client(), prefix and prefix + "/", recursive)

    def _list_with_obstore(self, prefix: str, recursive: bool) -> Iterator[ListedObject]:
        if recursive:
            for page in self.client.list(prefix or None, chunk_size=1000):
                yield from ((entry["path"], entry["size"], entry["e_tag"]) for entry in page)
        else:
            level = self.client.list_with_delimiter(prefix or None)
            yield from ((entry["path"], entry["size"], entry["e_tag"]) for entry in level["objects"])
            yield from ((directory, None, None) for directory in level["common_prefixes"])

    def _list_with_botocore(self, s3_client: Any, prefix: str, recursive: bool) -> Iterator[ListedObject]:
        options = {} if recursive else {"Delimiter": "/"}
        for page in s3_client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=prefix, **options):
            for entry in page.get("Contents", ()):  # A directory marker loses its slash, as it does in obstore.
                yield (
                    entry["Key"] if entry["Size"] else entry["Key"].removesuffix("/"),
                    entry["Size"],
                    entry.get("ETag"),
                )
            for entry in page.get("CommonPrefixes", ()):
                if is_supported_key(directory := entry["Prefix"].removesuffix("/")):
                    yield directory, None, None
                else:
                    yield from self._list_with_botocore(s3_client, entry["Prefix"], recursive=True)


def _translate_error(error: Exception, message: str) -> FeedlineError:
    status = _get_http_status(error)
    if status == 401:
        return create_error(grpc.StatusCode.UNAUTHENTICATED, f"{message}; check the server's credentials")
    if status == 403:
        return PermissionDeniedError(f"{message}; check that it exists, and the server's credentials")
    if status == 404:
        return create_error(grpc.StatusCode.NOT_FOUND, message)
    is_invalid_path = isinstance(error, exceptions.InvalidPathError | ValueError)
    return (InvalidArgumentError if is_invalid_path else UnavailableError)(message)


def _get_http_status(error: Exception) -> int | None:
    """Returns the HTTP status that caused `error`, or 401 if there are no usable credentials."""
    if isinstance(error, ClientError):
        return int(error.response["ResponseMetadata"]["HTTPStatusCode"])
    if isinstance(error, ConnectionError | HTTPClientError):
        return None
    reason = _summarize_error(error)  # obstore's error for a listing has no class of its own, whatever the status was.
    is_credential_error = isinstance(error, exceptions.UnauthenticatedError | BotoCoreError | GoogleAuthError)
    if is_credential_error or "401 Unauthorized" in reason:
        return 401
    if isinstance(error, exceptions.PermissionDeniedError | PermissionError) or "403 Forbidden" in reason:
        return 403
    return 404 if isinstance(error, FileNotFoundError) or "404 Not Found" in reason else None


def _summarize_error(error: Exception) -> str:
    """Returns the message on one line, without the debug dump that obstore appends."""
    return " ".join(str(error).partition("\n\nDebug source")[0].split())
