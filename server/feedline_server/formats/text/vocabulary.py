"""Vocabulary files: one entry on each line."""

import codecs
import hashlib
import json
import re

import numpy as np
import pyarrow as pa

from feedline.errors import FailedPreconditionError, InvalidArgumentError
from feedline.schema import BINARY_DTYPES
from feedline_server.columnar.arrow_arrays import from_arrow, to_arrow
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.columnar.layout import LeafColumn
from feedline_server.formats.file_types import NON_TEXT
from feedline_server.fs.file import REPIN_HINT
from feedline_server.plan.context import PlanContext

_TABLE_SUFFIXES = (".csv", ".tsv")
#: A delimiter between two fields. A comma followed by a space is punctuation, as in "Paris, France".
_DELIMITERS = {"tab": rb"\t", "comma": rb",(?! )", "semicolon": rb";(?! )", "pipe": rb"\|"}
_ENTRY_WITH_NUMBER = re.compile(rb"\S+( -?\d[\d.e-]*)+")


def read_vocabulary(path: str, dtype: str, plan_context: PlanContext) -> LeafColumn:
    """Returns the file's entries as strings or int64, depending on `dtype`, and pins its digest."""
    files = plan_context.resolve_files([path])
    if len(files) != 1:
        raise InvalidArgumentError(f"path matches {len(files):,} files; a vocabulary is one file")
    file = files[0]
    plan_context.settings.enforce_limit("max_element_bytes", file.size, f"the vocabulary {file.path} has")
    text = file.read_ranges(np.array([0]), np.array([file.size])).tobytes()
    # A file's pin only samples its content, but any changed entry changes the ids, so the whole file is pinned.
    digest = hashlib.blake2b(text, digest_size=16).digest()
    if plan_context.get_or_pin("entries", lambda: digest) != digest:
        raise FailedPreconditionError(f"{file.path} has changed since it was pinned. {REPIN_HINT}")
    lines = (text := text.removeprefix(codecs.BOM_UTF8)).splitlines()
    if plan_context.is_new:
        NON_TEXT.check_head(text, file.path, remedy="a vocabulary is uncompressed UTF-8 text")
        if problem := _find_problem(file.path, text, lines, dtype):
            raise InvalidArgumentError(
                f"{file.path} {problem}. A vocabulary file has one entry on each line and no header; write such a "
                ".txt file, or pass the entries as a list"
            )
    entries = BinaryColumn.from_values(lines)
    if not len(entries):
        raise InvalidArgumentError(f"{file.path} is empty; a vocabulary needs at least one entry")
    try:
        return entries if dtype in BINARY_DTYPES else from_arrow(to_arrow(entries, "string").cast(pa.int64()))
    except pa.ArrowInvalid as error:
        raise InvalidArgumentError(
            f"{file.path}: the column is {dtype}, so each line must be an integer: {str(error)[:200]!r}"
        ) from None


def _find_problem(path: str, text: bytes, lines: list[bytes], dtype: str) -> str:
    """Returns why the lines are probably not the entries, or "". Such a file would give unknown or shifted ids."""
    if _is_json(text) or (len(lines) > 1 and all(_is_json(line) for line in lines if line)):
        return "is JSON, which is unsupported"
    if path.lower().endswith(_TABLE_SUFFIXES):
        return "is a table, which is unsupported"
    non_blank = [line for line in lines if line.strip()]
    for name, pattern in _DELIMITERS.items():
        if non_blank and all(re.search(pattern, line.strip()) for line in non_blank):
            return f"is a table, which is unsupported: every line has a {name}"
    if (
        all(map(_ENTRY_WITH_NUMBER.fullmatch, non_blank))
        and len({line.split()[0] for line in non_blank}) == len(non_blank) > 1
    ):
        return "is a table, which is unsupported: every line ends with a count or an id"
    if dtype == "string":
        try:
            text.decode()
        except UnicodeDecodeError as error:
            return f"is not UTF-8 at offset {error.start:,}, and other encodings are unsupported"
    if lines[-2:] == [b"", b""]:
        return "ends with several blank lines, each of which would be an entry"
    distinct = set(lines)
    for line in non_blank if dtype in BINARY_DTYPES else ():
        if (stripped := line.rstrip(b" \t")) not in distinct:
            return f"has trailing whitespace after the entry {stripped.decode(errors='replace')!r:.80}"
    return ""


def _is_json(text: bytes) -> bool:
    """Whether `text` is a non-empty JSON object or array."""
    try:
        return text.lstrip().startswith((b"{", b"[")) and bool(json.loads(text))
    except ValueError, RecursionError:
        return False
