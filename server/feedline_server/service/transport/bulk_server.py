"""Authenticates bulk connections, and runs each as one Read call."""

import asyncio
import contextlib
import socket
from concurrent.futures import Executor
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from feedline._transport.bulk import CHALLENGE_BYTES, HEARTBEAT_SECONDS, MAGIC, MessageKind
from feedline._transport.calls import READ_METHOD_PATH
from feedline.errors import SERVICE_ERROR_TRAILER
from feedline.v1.service_pb2 import ReadRequest
from feedline.v1.transports_pb2 import BulkHeaders
from feedline_server.common.settings import KIB, Settings
from feedline_server.service.auth import TokenAuthenticator
from feedline_server.service.descriptors import DescriptorUse, is_descriptor_available
from feedline_server.service.listeners import get_max_request_bytes
from feedline_server.service.statuses import RetryableError
from feedline_server.service.tasks import cancel_tasks, start_task, wait_for_tasks
from feedline_server.service.tls import create_context_source
from feedline_server.service.transport.bulk import BulkContext
from feedline_server.service.transport.bulk_connection import BulkConnection, ProtocolError
from feedline_server.service.transport.bulk_listener import HANDSHAKE_TIMEOUT_SECONDS, receive_route
from feedline_server.service.transport.offers import ServiceSigner

#: The most that is read from a client before it is authenticated.
_MAX_HEADERS_BYTES = 16 * KIB
_MIN_HEARTBEAT_SECONDS = 0.05


class BulkServer:
    def __init__(
        self,
        settings: Settings,
        signer: ServiceSigner,
        authenticator: TokenAuthenticator,
        handle_read: Any,
        sending_pool: Executor,
    ) -> None:
        """`handle_read` is the handler that gRPC calls for Read."""
        self._settings, self._signer, self._authenticator = settings, signer, authenticator
        self._handle_read, self._sending_pool = handle_read, sending_pool
        self._get_tls_context = create_context_source(settings)
        self._call_tasks: set[asyncio.Task[None]] = set()
        self._handshake_count = 0

    async def wait_for_calls(self, timeout_seconds: float) -> None:
        await wait_for_tasks(self._call_tasks, timeout_seconds)

    async def serve_connection(self, accepted_socket: socket.socket, address: tuple[str, int], stream_id: int) -> None:
        """A connection that is malformed or over a limit is closed without a reply. Its client then uses gRPC.

        `stream_id` is 0 unless a supervisor has numbered the stream.
        """
        connection = BulkConnection(accepted_socket, address, self._sending_pool)
        tasks: set[asyncio.Task[None]] = set()
        with contextlib.closing(connection):
            if self._handshake_count >= self._settings.max_streams or not is_descriptor_available(DescriptorUse.BULK):
                return
            self._handshake_count += 1
            try:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
                    await receive_route(accepted_socket)  # The offer may have come from a replica that has workers.
                    call = await self._receive_call(connection)
            except OSError, DecodeError, RetryableError:
                return
            finally:
                self._handshake_count -= 1
            if call is None:
                return
            request, context, heartbeat_seconds = call
            context.stream_id = stream_id
            try:
                start_task(self._handle_read(request, context), tasks, self._call_tasks)
                start_task(connection.send_heartbeats(heartbeat_seconds), tasks)
                # The client closes first. Otherwise its next heartbeat would reset the connection, and so discard the
                # frames that are still in this socket's buffer.
                await connection.wait_until_disconnected()
            finally:
                await cancel_tasks(tasks)

    async def _receive_call(self, connection: BulkConnection) -> tuple[ReadRequest, BulkContext, float] | None:
        """Returns the request, its context and the heartbeat interval, or None after rejecting the credentials."""
        await connection.start(self._get_tls_context() if self._get_tls_context else None)
        if await connection.receive_exactly(len(MAGIC)) != MAGIC:
            raise ProtocolError("the connection does not begin with the magic bytes")
        await connection.send_bytes(self._signer.compute_proof(await connection.receive_exactly(CHALLENGE_BYTES)))
        headers = BulkHeaders.FromString(await connection.receive_message(MessageKind.HEADERS, _MAX_HEADERS_BYTES))

        certificate = connection.client_certificate
        subject = self._signer.verify_subject(certificate, headers.certificate_identity) if certificate else b""
        context = BulkContext(connection, headers.authorization, subject or b"")
        if error := self._authenticator.find_access_error(READ_METHOD_PATH, context.invocation_metadata()):
            await context.abort(error.code, str(error), [(SERVICE_ERROR_TRAILER, "1")])
        elif subject is None:  # The certificate may have been renewed since GetTransports.
            await context.abort(grpc.StatusCode.UNAVAILABLE, "certificate_identity is not of this client certificate")
        else:
            request = await connection.receive_message(MessageKind.REQUEST, get_max_request_bytes(self._settings))
            is_valid = 0 < headers.heartbeat_seconds < HEARTBEAT_SECONDS
            interval = max(headers.heartbeat_seconds, _MIN_HEARTBEAT_SECONDS) if is_valid else HEARTBEAT_SECONDS
            return ReadRequest.FromString(request), context, interval
        await connection.wait_until_disconnected()
        return None
