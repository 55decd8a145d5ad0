"""feedline head --decode: token ids as text, with one string for each document."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import Any

from feedline._builder.labels import is_label_name
from feedline.errors import FailedPreconditionError, InvalidArgumentError

type Element = dict[str, Any]

_TOKENS_NAME = re.compile(r"(.*[_./])?(tokens|(input|token)_ids)|ids", re.IGNORECASE)
#: The columns that only delimit documents. The strings show what they hold.
_LAYOUT_NAME = re.compile(
    r"segment_(ids|lengths)|positions|position_ids|cu_seqlens|max_seqlen|seq_idx|(cu_seq_lens|max_length)_[qk]"
)


class TokenDecoder:
    def __init__(self, path: Path) -> None:
        """`path` is a local tokenizer.json, or the directory that contains one."""
        try:
            from tokenizers import Tokenizer
        except ImportError as error:
            raise FailedPreconditionError(f"{error}; for --decode, pip install 'feedline[text]'") from None
        path = path / "tokenizer.json" if path.is_dir() else path
        try:
            tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
            # Only version 1 of the library has a separate class for encoding and decoding.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # Version 0 raises the base class.
            raise InvalidArgumentError(
                f"--decode needs a tokenizer.json on this machine, but cannot use {str(path)!r}: {error!s:.300}"
            ) from None

    def decode_element(self, element: Element, names: Collection[str]) -> Element:
        """Returns the columns `names`, by default all but those of the layout, with their token ids decoded.

        A token column becomes a list of documents, or for a batch one such list for each row. It is a list of integers
        that is in `names`, or has the name of tokens, or has the name of labels and the shape of tokens.
        """
        for name in set(names) - element.keys():
            raise InvalidArgumentError(f"there is no column {name!r}; the columns are {', '.join(map(repr, element))}")
        token_shapes = [_get_shape(value) for name, value in element.items() if _TOKENS_NAME.fullmatch(name)]
        decoded = {}
        for name in names or [name for name in element if not _LAYOUT_NAME.fullmatch(name)]:
            is_labels = is_label_name(name) and _get_shape(element[name]) in token_shapes
            is_selected = name in names or _TOKENS_NAME.fullmatch(name) or is_labels
            is_tokens = is_selected and not _LAYOUT_NAME.fullmatch(name) and _is_integer_list(element[name])
            decoded[name] = _map_documents(element, name, self._decode_ids) if is_tokens else element[name]
        return decoded

    def _decode_ids(self, ids: Sequence[int]) -> str:
        """A run of values that are not ids, such as the label -100, is shown as its length."""
        pieces = []
        for is_id, group in groupby(ids, lambda value: 0 <= value < 2**32):
            run = [*group]
            pieces.append(self._tokenizer.decode(run, skip_special_tokens=False) if is_id else f"[{len(run)} masked]")
        return "".join(pieces)


def format_decoded_element(index: int, element: Element) -> Iterator[str]:
    """Yields one line for each document of a result of `decode_element`, and one for each other column."""

    def format_value(label: str, value: Any) -> Iterator[str]:
        if isinstance(value, list) and value and isinstance(value[0], str | list):
            for item_index, item in enumerate(value):
                yield from format_value(f"{label}[{item_index}]", item)
        else:
            yield f"{index}: {label}: {json.dumps(value, ensure_ascii=False)}"

    for name, value in element.items():
        yield from format_value(name, value)


def _get_shape(value: Any) -> list[int]:
    """Returns the lengths of `value`, of its first item, and so on."""
    return [len(value), *_get_shape(next(iter(value), None))] if isinstance(value, list) else []


def _is_integer_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int or _is_integer_list(item) for item in value)


def _map_documents(element: Element, name: str, decode: Callable[[Sequence[int]], str]) -> list[Any]:
    values = element[name]
    if values and isinstance(values[0], list):
        # A padding-free batch has one row, to which all of cu_seq_lens_q applies.
        layout_names = element.keys() & {name, "segment_ids", "segment_lengths", f"{name}_length"}
        rows = (element | {column: element[column][row] for column in layout_names} for row in range(len(values)))
        return [_map_documents(row, name, decode) for row in rows]
    return [decode(values[start:stop]) for start, stop in _find_documents(element, name)]


def _find_documents(row: Element, name: str) -> list[tuple[int, int]]:
    """Returns the start and stop of each document in the column `name` of one row. Padding is in none of them."""
    if "cu_seq_lens_q" in row:
        return [*pairwise(row["cu_seq_lens_q"])]
    if "segment_lengths" in row:
        return [(start, stop) for start, stop in pairwise([0, *accumulate(row["segment_lengths"])]) if start < stop]
    if "segment_ids" in row and "positions" in row and len(ids := row["segment_ids"]) == len(row[name]):
        bounds = pairwise([0, *accumulate(len([*run]) for _, run in groupby(ids))])
        return [(start, stop) for start, stop in bounds if ids[start]]
    return [(0, row.get(f"{name}_length", len(row[name])))]
