"""A certificate authority for one test."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


class CertificateAuthority:
    def __init__(self, directory, name):
        self._directory, self._name, self._key = directory, name, ec.generate_private_key(ec.SECP256R1())
        self.file = directory / f"{name}.ca"
        self.file.write_bytes(self._sign(name, self._key, x509.BasicConstraints(ca=True, path_length=0), 1))

    def issue(self, name, days=1):
        """Writes a certificate for 127.0.0.1 and feedline.test, and its key. Returns both paths."""
        key = ec.generate_private_key(ec.SECP256R1())
        hosts = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("feedline.test")]
        cert_file, key_file = self._directory / f"{name}.crt", self._directory / f"{name}.key"
        cert_file.write_bytes(self._sign(name, key, x509.SubjectAlternativeName(hosts), days))
        key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        return cert_file, key_file

    def _sign(self, name, key, extension, days):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={common_name}") for common_name in (self._name, name))
        now = datetime.now(UTC)
        validity = now - timedelta(days=2), now + timedelta(days=days)
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *validity)
        return builder.add_extension(extension, False).sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)
