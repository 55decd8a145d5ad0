"""Distinguishes a valid file of another format from a corrupt one, by its first bytes."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from feedline.errors import DataLossError, InvalidArgumentError
from feedline_server.formats.base import FormatContext
from feedline_server.formats.file_types import NON_TEXT
from feedline_server.fs.file import File
from feedline_server.kernels.crc32c import starts_with_tfrecord_header

HEAD_BYTES = 512

#: The formats that a caller may expect, and those that `NON_TEXT` lacks.
_BINARY_SIGNATURES = {
    "tar": rb".{257}ustar",  # First, because it begins with a file name.
    "Parquet": rb"PAR1",
    "encrypted Parquet": rb"PARE",
    "Arrow": rb"ARROW1|\xff{4}...\0[^\0]\0\0\0",
    "Feather version 1": rb"FEA1",
    "npy": rb"\x93NUMPY",
    "Megatron index": rb"MMIDIDX\0\0",
    "fairseq index": rb"TNTIDX\0\0",
    "safetensors": rb'.{4}\0{4}\{"',
    "pickle": rb"\x80[\x02\x03][\](}c]",
    "zip or npz": rb"PK\x03\x04",
}
_TEXT_SIGNATURES = {
    "Git LFS pointer": rb"version https://git-lfs",
    "JSON": rb'\s*(?:\{\s*["}]|\[\s*[-\d"\[\]{])',
    "HTML or XML": rb"\s*<[!?\w]",
    "CSV": rb'"?[A-Za-z_,][^\n]*[,;\t][^\n]*\n[^\n]*[,;\t]',
}
#: Compression formats that have no signature.
_BINARY_SUFFIXES = {".br": "Brotli", ".snappy": "Snappy", ".deflate": "deflate"}
_TEXT_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".txt", ".md", ".yaml", ".yml")
_CONTROL_CHARACTER = re.compile(rb"[\0-\x08\x0e-\x1f]")
_REMEDIES = {
    "Parquet": "read it with read_parquet",
    "Arrow": "read it with read_arrow",
    "npy": "read it with read_npy",
    "tar": "read it with read_webdataset",
    "TFRecord": "read it with read_tfrecord",
    "encrypted Parquet": "write it again without encryption",
    "Feather version 1": "write it again as version 2",
    "Git LFS pointer": "fetch its contents with `git lfs pull`",
}


class UnsupportedFileError(InvalidArgumentError):
    """The file is valid, but cannot be read."""


def read_head(file: File) -> bytes:
    return file.read_at(0, min(file.size, HEAD_BYTES)).tobytes()


def identify_format(head: bytes, path: str) -> str:
    """Returns the format of a file that begins with `head`, or "" if it is not recognized."""
    if starts_with_tfrecord_header(np.frombuffer(head, np.uint8)):
        return "TFRecord"
    is_text = bool(head) and not _CONTROL_CHARACTER.search(head)
    for name, signature in (_BINARY_SIGNATURES | _TEXT_SIGNATURES if is_text else _BINARY_SIGNATURES).items():
        if re.match(signature, head, re.DOTALL):
            return name
    suffix = os.path.splitext(path)[1].lower()
    return "plain text" if is_text and suffix in _TEXT_SUFFIXES else _BINARY_SUFFIXES.get(suffix, "")


def reject_other_format(head: bytes, path: str, expected: str) -> None:
    """Raises UnsupportedFileError if a file that cannot be read as `expected` has another known format."""
    actual, remedy = identify_format(head, path), f"convert it to {expected}, or pass paths that do not match it"
    if not actual:
        try:
            NON_TEXT.check_head(head, path, remedy)
        except InvalidArgumentError as error:
            raise UnsupportedFileError(str(error)) from None
    elif actual != expected:
        remedy = _REMEDIES.get(actual, remedy)
        raise UnsupportedFileError(
            f"{path} has the unsupported file type {actual}, where {expected} is expected; {remedy}"
        )


@contextmanager
def reject_other_format_on_error(file: File, expected: str) -> Iterator[None]:
    """Replaces a DataLossError with an UnsupportedFileError if the file is of another format than `expected`."""
    try:
        yield
    except DataLossError:
        reject_other_format(read_head(file), file.path, expected)
        raise


def create_unsupported_error(path: str, reason: object) -> UnsupportedFileError:
    """Returns the error for a valid file of the expected format that uses an unsupported feature."""
    return UnsupportedFileError(f"{path} uses an unsupported feature: {reason}. Write the file again without it")


def open_supported_files[T](
    context: FormatContext, open_file: Callable[[int], T], file_indices: Iterable[int] | None = None
) -> Mapping[int, T]:
    """As `context.open_files`, but a stored dataset that skips errors keeps skipping unsupported files."""

    def open_or_skip(file_index: int) -> T:
        try:
            return open_file(file_index)
        except UnsupportedFileError as error:
            raise DataLossError(str(error)) from None

    skips_unsupported = context.skips_errors and not context.plan_context.is_new
    return context.open_files(open_or_skip if skips_unsupported else open_file, file_indices)
