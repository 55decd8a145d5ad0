"""Reads token and certificate files, for the client and the server. No error message quotes their contents."""

import ipaddress
import re
from pathlib import Path
from typing import NamedTuple

from feedline.errors import InvalidArgumentError

_TOKEN = re.compile(r"[!-~]{16,4096}")
_TOKEN_RULE = "a token is 16 to 4,096 ASCII characters without spaces, such as `openssl rand -hex 32` prints"


class PemFiles(NamedTuple):
    """The contents of the TLS files, in the order of the arguments of `grpc.ssl_channel_credentials`."""

    ca: bytes | None
    key: bytes | None
    cert: bytes | None


def check_token(token: str, source: str) -> str:
    if not _TOKEN.fullmatch(token):
        raise InvalidArgumentError(f"{source} is no token; {_TOKEN_RULE}")
    return token


def read_tokens(path: Path) -> list[str]:
    """Returns the tokens in `path`, one on each line. Blank lines and lines that start with # are skipped."""
    lines = enumerate((line.strip() for line in _read_file(path).decode("utf-8-sig", "replace").splitlines()), 1)
    tokens = [
        check_token(line, f"line {line_number} of {path}") for line_number, line in lines if line and line[0] != "#"
    ]
    if not tokens:
        raise InvalidArgumentError(f"{path} holds no token; {_TOKEN_RULE}")
    return tokens


def read_pem_files(ca: Path | None, key: Path | None, cert: Path | None) -> PemFiles:
    return PemFiles(*(_read_file(path) if path else None for path in (ca, key, cert)))


def check_pem_files(ca: Path | None, key: Path | None, cert: Path | None) -> None:
    """Raises InvalidArgumentError for invalid files, which gRPC would accept and then fail every handshake with."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca:
            context.load_verify_locations(ca)
    except OSError as error:
        raise InvalidArgumentError(f"{ca} must hold certificates in PEM form: {error}") from None
    try:
        if cert:
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise InvalidArgumentError(
            f"{cert} and {key} must hold a certificate and its own key, unencrypted and in PEM form: {error}"
        ) from None


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot read {path} ({error.strerror}); check the path and its permissions"
        ) from None
