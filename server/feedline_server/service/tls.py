"""The server's certificate. Its files are checked for each new connection, so a change takes effect immediately."""

import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from feedline._transport.credentials import PemFiles, check_pem_files, read_pem_files
from feedline.errors import InvalidArgumentError
from feedline_server.common.settings import Settings

log = logging.getLogger(__name__)


def create_server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    """Returns credentials for one address, or None without TLS."""
    if not (settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise InvalidArgumentError("TLS needs both --tls-cert and --tls-key")
    files = _CertificateFiles(settings, _create_grpc_configuration)
    reload: Any = files.reload_if_changed  # gRPC's type stubs do not know that it may return None.
    return grpc.dynamic_ssl_server_credentials(files.load_configuration(), reload, bool(settings.tls_client_ca))


def create_context_source(settings: Settings) -> Callable[[], ssl.SSLContext] | None:
    """Returns a function that gives the TLS context for a new bulk connection, or None without TLS."""
    if not settings.tls_cert:
        return None

    def create_context(pem_files: PemFiles) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
        context.num_tickets = 0
        try:
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
            if settings.tls_client_ca:
                context.load_verify_locations(settings.tls_client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise InvalidArgumentError(f"cannot load the TLS files: {error}") from None
        return context

    files = _CertificateFiles(settings, create_context)
    context = files.load_configuration()

    def get_context() -> ssl.SSLContext:
        nonlocal context
        context = files.reload_if_changed() or context
        return context

    return get_context


def get_client_subject(context: Any) -> bytes:
    """Returns an identifier of the caller's certificate that survives renewal. It is empty without a certificate."""
    properties = context.auth_context()
    subject = b"".join(properties.get("x509_subject", ()))
    # SPIFFE certificates share one subject, and differ in their URI.
    alternative_names = properties.get("peer_uri" if subject else "x509_subject_alternative_name", ())
    return b"\n".join(filter(None, [subject, *sorted(alternative_names)]))


def _create_grpc_configuration(pem_files: PemFiles) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(pem_files.key or b"", pem_files.cert or b"")], pem_files.ca)


class _CertificateFiles[Configuration]:
    def __init__(self, settings: Settings, create_configuration: Callable[[PemFiles], Configuration]) -> None:
        self._create_configuration = create_configuration
        ca_path = Path(settings.tls_client_ca) if settings.tls_client_ca else None
        self._paths = ca_path, Path(settings.tls_key), Path(settings.tls_cert)
        self._pem_files: PemFiles | None = None
        self._last_error = ""

    def load_configuration(self) -> Configuration:
        pem_files = read_pem_files(*self._paths)
        check_pem_files(*self._paths)
        configuration = self._create_configuration(pem_files)
        self._pem_files, self._last_error = pem_files, ""
        return configuration

    def reload_if_changed(self) -> Configuration | None:
        """Returns None to keep the current certificate, as when a new one has been written but its key has not."""
        try:
            return None if read_pem_files(*self._paths) == self._pem_files else self.load_configuration()
        except InvalidArgumentError as error:
            if self._last_error != str(error):
                log.warning("%s; the earlier certificates stay in use", error)
            self._last_error = str(error)
            return None
