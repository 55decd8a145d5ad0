"""Fencing tokens order the streams of a consumer. The high half is a counter, and the low half is a secret.

The protocol and the stored messages call them tickets.
"""

import secrets
import time

from feedline.errors import InvalidArgumentError
from feedline.v1.store_pb2 import StoredConsumer

_SECRET_BITS = 32
_MAX_CLOCK_SKEW_SECONDS = 365 * 86400


def issue_fencing_token(record: StoredConsumer) -> int:
    # Counting from the clock keeps tokens increasing even if a stream brings one to an empty store.
    counter = max((record.issued >> _SECRET_BITS) + 1, int(time.time()))
    record.issued = counter << _SECRET_BITS | secrets.randbits(_SECRET_BITS)
    return record.issued


def check_fencing_token(record: StoredConsumer, fencing_token: int) -> None:
    if fencing_token > record.issued and fencing_token >> _SECRET_BITS > time.time() + _MAX_CLOCK_SKEW_SECONDS:
        raise InvalidArgumentError(f"ticket {fencing_token} was never issued; pass Opened.ticket, or leave it unset")
