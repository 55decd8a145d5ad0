"""Which credential may commit as a consumer: the one that committed first, its successors, and admins."""

import functools
import hashlib
import hmac
import os
from dataclasses import dataclass, field

from feedline.errors import PermissionDeniedError
from feedline.v1.store_pb2 import StoredConsumer

#: How many of the owner's latest fencing tokens still prove ownership after its bearer token is rotated.
_MAX_OWNER_FENCING_TOKENS = 16


@dataclass(frozen=True)
class Credential:
    #: The caller's token or certificate subject, then the tokens that it replaces. Empty without authentication.
    identities: tuple[bytes, ...] = field(default=(), repr=False)
    is_admin: bool = False
    #: Whether it is the server's only read-only token.
    is_only_token: bool = False


#: A caller of a server that has no authentication.
ANONYMOUS = Credential(is_admin=True)


def check_owner(record: StoredConsumer, consumer: str, credential: Credential, fencing_token: int = 0) -> None:
    """Raises PermissionDeniedError unless the consumer has no owner, or the caller is its owner or an admin."""
    if record.HasField("owner") and not credential.is_admin and not _is_owner(record, credential, fencing_token):
        raise PermissionDeniedError(
            f"consumer {consumer!r} belongs to another token or client certificate; use another consumer name, with "
            "state=client.export_snapshot(...) to continue from its commit. If this token replaces the owner's, "
            "put the line '# replaces OLD_TOKEN' above it in the server's --token-file"
        )


def record_fencing_token(record: StoredConsumer, credential: Credential, fencing_token: int) -> None:
    """Records `fencing_token` if it was issued to the owner."""
    if record.HasField("owner") and _is_owner(record, credential):
        record.owner.tickets[:] = [*record.owner.tickets, fencing_token][-_MAX_OWNER_FENCING_TOKENS:]


def update_owner(record: StoredConsumer, credential: Credential, fencing_token: int) -> None:
    """Updates the owner for a commit that `check_owner` has allowed. An admin's commit keeps another owner."""
    if credential.identities and (not record.HasField("owner") or _is_owner(record, credential, fencing_token)):
        owner = record.owner
        owner.salt = owner.salt or os.urandom(16)
        owner.digest = _hash_identity(credential.identities[0], owner.salt)
        owner.was_only_token |= credential.is_only_token


def _is_owner(record: StoredConsumer, credential: Credential, fencing_token: int = 0) -> bool:
    owner = record.owner
    if fencing_token and fencing_token in (record.ticket, *owner.tickets):
        return True
    if owner.was_only_token and credential.is_only_token:
        return True
    return any(
        hmac.compare_digest(_hash_identity(identity, owner.salt), owner.digest) for identity in credential.identities
    )


@functools.lru_cache(1024)
def _hash_identity(identity: bytes, salt: bytes) -> bytes:
    """Uses a password hash, so that even a weak token is expensive to recover from a copy of the store."""
    return hashlib.scrypt(identity, salt=salt, n=2**14, r=8, p=1, dklen=32)
