"""Tells a client over gRPC which other transports it can use, and signs what a bulk connection must present."""

import hashlib
import hmac
import ssl
from collections.abc import Collection
from typing import Any

from feedline._transport.bulk import CHALLENGE_BYTES
from feedline.errors import InvalidArgumentError
from feedline.v1.transports_pb2 import GetTransportsRequest, TransportOffer
from feedline_server.service.tls import get_client_subject
from feedline_server.service.transport.control_channel import ControlChannelListener

_SIGNATURE_BYTES = hashlib.sha256().digest_size


class ServiceSigner:
    """Signs with the key in the store, so that any replica can verify what another has signed."""

    def __init__(self, service_key: bytes) -> None:
        self.service_key = service_key

    def compute_proof(self, challenge: bytes) -> bytes:
        return hmac.digest(self.service_key, b"proof:" + challenge, "sha256")

    def hash_route(self, *fields: str | int) -> int:
        """Returns a 64-bit hash that reveals nothing about `fields`, since a route is sent unencrypted."""
        return int.from_bytes(hmac.digest(self.service_key, f"route:{fields!r}".encode(), "sha256")[:8])

    def sign_subject(self, certificate: bytes, subject: bytes) -> bytes:
        """Binds a DER certificate to its subject as gRPC formats it, which is what owns a consumer."""
        message = b"subject:" + hashlib.sha256(certificate).digest() + subject
        return hmac.digest(self.service_key, message, "sha256") + subject

    def verify_subject(self, certificate: bytes, signed_subject: bytes) -> bytes | None:
        """Returns the subject, or None unless `sign_subject` returned `signed_subject` for this certificate."""
        subject = signed_subject[_SIGNATURE_BYTES:]
        return subject if hmac.compare_digest(self.sign_subject(certificate, subject), signed_subject) else None


class TransportOffers:
    def __init__(
        self,
        grpc_ports: Collection[int],
        bulk_port: int,
        signer: ServiceSigner,
        control_channels: ControlChannelListener,
    ) -> None:
        """`bulk_port` is 0 if the server has none."""
        self._grpc_ports, self._bulk_port = grpc_ports, bulk_port
        self._signer, self._control_channels = signer, control_channels

    def create_offer(self, request: GetTransportsRequest, context: Any) -> TransportOffer:
        if len(request.challenge) != CHALLENGE_BYTES:
            raise InvalidArgumentError(f"challenge has {len(request.challenge)} bytes; it must have {CHALLENGE_BYTES}")
        if request.port not in self._grpc_ports:  # The client is behind a proxy, which its data must not bypass.
            return TransportOffer()
        offer = TransportOffer(control_socket=self._control_channels.offer_abstract_socket())
        if self._bulk_port:
            offer.bulk_port, offer.proof = self._bulk_port, self._signer.compute_proof(request.challenge)
            for pem in context.auth_context().get("x509_pem_cert", ()):
                certificate = ssl.PEM_cert_to_DER_cert(pem.decode())
                offer.certificate_identity = self._signer.sign_subject(certificate, get_client_subject(context))
        return offer
