"""The table and key range of a Bigtable node's spec. It does not import the Bigtable library."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from feedline.errors import InvalidArgumentError, PermissionDeniedError
from feedline_server.common.settings import Settings

_TABLE = re.compile(r"projects/[\w.:-]+/instances/[\w-]+/tables/[\w.-]+", re.ASCII)
_PROFILE = re.compile(r"[\w.-]*", re.ASCII)
MAX_KEY_BYTES = 4096


class TableName(NamedTuple):
    path: str
    profile: str

    @classmethod
    def from_spec(cls, spec: Any, settings: Settings) -> TableName:
        """Raises InvalidArgumentError if the name is malformed, and PermissionDeniedError if it is not allowed."""
        path, profile = spec.table, spec.app_profile
        if not _TABLE.fullmatch(path):
            raise InvalidArgumentError(f"table is {path!r}; it must look like projects/P/instances/I/tables/T")
        if not _PROFILE.fullmatch(profile):
            raise InvalidArgumentError(f"app_profile is {profile!r}; it must be an id of letters, digits, _, - and .")
        if not any(fnmatch.fnmatchcase(path, pattern) for pattern in settings.allow_bigtable):
            raise PermissionDeniedError(f"this server may not read {path}; start it with --allow-bigtable '{path}'")
        return cls(path, profile)


class KeyRange(NamedTuple):
    """The half-open range from `start` to `end`. An empty `end` is the end of the table."""

    start: bytes
    end: bytes

    @classmethod
    def from_spec(cls, spec: Any) -> KeyRange:
        prefix, start, end = (get_bytes_field(spec, field) for field in ("prefix", "start", "end"))
        if end and start > end:
            raise InvalidArgumentError(f"start is {start!r}, which sorts after end, {end!r}; scans are ascending")
        stem = prefix.rstrip(b"\xff")
        past_prefix = stem and stem[:-1] + bytes([stem[-1] + 1])
        return cls(max(start, prefix), min(filter(None, (end, past_prefix)), default=b""))

    @property
    def is_empty(self) -> bool:
        return bool(self.end) and self.start >= self.end

    def get_range_after(self, key: bytes) -> KeyRange:
        """Returns the part of the range that sorts after `key`."""
        if len(key) == MAX_KEY_BYTES and (stem := key.rstrip(b"\xff")):  # Bigtable would reject a longer bound.
            return KeyRange(stem[:-1] + bytes([stem[-1] + 1]), self.end)
        return KeyRange(key + b"\0", self.end)

    def is_interior_key(self, key: bytes) -> bool:
        return self.start < key and (not self.end or key < self.end)

    def split_at(self, keys: Iterable[bytes]) -> list[KeyRange]:
        """Returns consecutive ranges that cover this one. `keys` may be unsorted, repeated or out of range."""
        bounds = [self.start, *sorted(set(filter(self.is_interior_key, keys))), self.end]
        return [] if self.is_empty else [KeyRange(*pair) for pair in itertools.pairwise(bounds)]

    def get_normalized_fields(self) -> dict[str, Any]:
        """Returns this range's fields of the node's normalized spec."""
        return {"start_bytes": self.start, "end_bytes": self.end}


def get_bytes_field(message: Any, field: str) -> bytes:
    """Returns a field that may be set as the string `field` or as the bytes `field`_bytes."""
    value: bytes = getattr(message, field).encode() or getattr(message, field + "_bytes")
    return value


def get_choice_field(spec: Any, field: str, choices: Sequence[str]) -> str:
    """Returns the field's value, which must be in `choices`. The first choice is the default."""
    value: str = getattr(spec, field) or choices[0]
    if value not in choices:
        raise InvalidArgumentError(f"{field} is {value!r}; it must be one of {', '.join(map(repr, choices))}")
    return value
