"""Object keys that are valid in a bucket, but that obstore cannot address."""

import re

from feedline.errors import InvalidArgumentError

_UNSUPPORTED_KEY = re.compile(r"(?:\A|/)\.{0,2}(?:/|\Z)|[\x00-\x1f\x7f]")


class UnsupportedKeyError(InvalidArgumentError):
    """A listing has a key that obstore rejects, and no other client can list the bucket."""


def is_supported_key(key: str) -> bool:
    """obstore cannot address a key with a control character, or with a segment that is empty, `.` or `..`."""
    return _UNSUPPORTED_KEY.search(key) is None
