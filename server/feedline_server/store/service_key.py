"""The secret that the replicas of a service share. With it, a client verifies that a bulk port belongs to them."""

import logging
import os

from feedline.errors import FeedlineError
from feedline_server.store.base import Store

log = logging.getLogger(__name__)

_STORE_KEY = "service/key"
_KEY_BYTES = 32


def load_service_key(store: Store) -> bytes:
    """Returns the store's key, which the first server creates. If the store is unwritable, returns a private key."""
    new_key = os.urandom(_KEY_BYTES)
    try:
        while (entry := store.get(_STORE_KEY)) is None:
            if store.put(_STORE_KEY, new_key, None):
                return new_key
    except FeedlineError as error:
        log.info(
            "the store has no service key, so other replicas cannot take this server's bulk connections: %s", error
        )
        return new_key
    return entry.value
