"""Digests of specs and pins. They use a canonical serialization, since protobuf's differs between builds.

It includes only the fields that are set, by number, so a field added in a later release changes no digest.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from google.protobuf.message import Message

#: Fields that give the location of the data. They are omitted, so that data can move.
_LOCATION_FIELDS = {"path", "paths", "base"}


def compute_digest(message: Message | None, *extra_values: str) -> str:
    """Returns the digest of `message` and `extra_values`, such as the digests of a node's inputs."""
    hasher = hashlib.blake2b(digest_size=16)
    for data in _serialize_value([message or b"", *extra_values]):
        hasher.update(data)
    return hasher.hexdigest()


def copy_without_fields[M: Message](message: M, *fields: str) -> M:
    """Returns a copy of `message` with `fields` cleared."""
    copy = type(message)()
    copy.CopyFrom(message)
    for name in fields:
        copy.ClearField(name)
    return copy


def copy_without_defaults[M: Message](message: M, **defaults: object) -> M:
    """Returns a copy without the fields that equal their entry in `defaults`, so that both forms have one digest."""
    return copy_without_fields(
        message, *(name for name, default in defaults.items() if getattr(message, name) == default)
    )


def _serialize_value(value: Any) -> Iterator[bytes]:
    if isinstance(value, Message):
        value = {field.number: item for field, item in value.ListFields() if field.name not in _LOCATION_FIELDS}
    if isinstance(value, Mapping):
        yield b"{"
        for key in sorted(value):
            yield from _serialize_value(key)
            yield from _serialize_value(value[key])
        yield b"}"
    elif isinstance(value, str | bytes):
        data = value.encode() if isinstance(value, str) else value
        yield b"%d:" % len(data)
        yield data
    elif isinstance(value, int):
        yield b"i%d;" % value
    elif isinstance(value, float):
        yield b"f" + struct.pack("<d", value)
    elif isinstance(value, Sequence) and len(value) and type(value[0]) is int:  # A fast path for many file sizes.
        yield b"[i%s;]" % ";i".join(map(str, value)).encode()
    elif isinstance(value, Sequence) and len(value) and type(value[0]) is str:  # And for many file names.
        yield b"[%s]" % b"".join([b"%d:%s" % (len(data), data) for data in map(str.encode, value)])
    elif isinstance(value, Iterable):
        yield b"["
        for item in value:
            yield from _serialize_value(item)
        yield b"]"
    else:
        raise TypeError(f"no canonical form for {type(value).__name__}")
