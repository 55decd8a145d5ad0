"""Signs cursor states, so that the server recognizes those that it has produced itself.

A state from a client may be wrong for its position, and so may every state that a stream derives from it. A signature
is a MAC over a state, the global order that it belongs to, and the first row for which it is valid.
"""

import hashlib
import hmac

from feedline.v1.store_pb2 import CursorState

_ROW_BYTES, _MAC_BYTES = 8, 12
#: The tag and length of `CursorState.signature`. Appending the field to a serialized state sets it.
_FIELD_HEADER = CursorState(signature=bytes(_ROW_BYTES + _MAC_BYTES)).SerializeToString()[: -_ROW_BYTES - _MAC_BYTES]


def remove_signature(signed_state: bytes) -> bytes:
    return signed_state[: -len(_FIELD_HEADER) - _ROW_BYTES - _MAC_BYTES]


class CursorSigner:
    def __init__(self, secret: str, order_id: str) -> None:
        self._key = hashlib.blake2b(f"{secret}/{order_id}".encode()).digest()

    def sign_state(self, state: bytes, first_row: int) -> bytes:
        """Returns `state` with a signature which says that it is valid at `first_row` and at every later row."""
        payload = state + _FIELD_HEADER + first_row.to_bytes(_ROW_BYTES)
        return payload + self._compute_mac(payload)

    def verify_state(self, state: bytes) -> int | None:
        """Returns the `first_row` that `state` was signed with, or None if this signer has not signed it."""
        payload, mac = state[:-_MAC_BYTES], state[-_MAC_BYTES:]
        return int.from_bytes(payload[-_ROW_BYTES:]) if hmac.compare_digest(mac, self._compute_mac(payload)) else None

    def _compute_mac(self, payload: bytes) -> bytes:
        return hashlib.blake2b(payload, digest_size=_MAC_BYTES, key=self._key).digest()
