"""Regular expressions. Arrow matches them with RE2, in time linear in the text."""

import pyarrow as pa
import pyarrow.compute as pc

from feedline.schema import BINARY_DTYPES
from feedline_server.expressions.strings import apply_arrow_function
from feedline_server.expressions.terms import ExpressionError, Term, get_constant_bytes, require_dtype


def match_regex(x: Term, pattern: Term) -> Term:
    """Whether the pattern occurs anywhere in the string."""
    regex = _parse_pattern(x, pattern)
    return apply_arrow_function(
        lambda array: pc.match_substring_regex(array, regex).fill_null(False), "bool", x, read_as=x.dtype
    )


def replace_regex(x: Term, pattern: Term, replacement: Term) -> Term:
    regex, text = _parse_pattern(x, pattern), get_constant_bytes(replacement, "the replacement")
    if error := _find_error(x, regex, text):
        raise ExpressionError(f"the replacement is invalid ({error}); write a group as \\1, and a backslash as \\\\")
    return apply_arrow_function(
        lambda array: pc.replace_substring_regex(array, regex, text), x.dtype, x, read_as=x.dtype, growth=len(text) + 1
    )


def extract_regex(x: Term, pattern: Term) -> Term:
    """Returns the first group of the first match, or the whole match if the pattern has no group."""
    regex = _parse_pattern(x, pattern)
    # Arrow's own extraction needs a name for every group.
    whole_text, group = b"\\A(?s:.*?)(%s)(?s:.*)" % regex, rb"\1" if _find_error(x, regex, rb"\1") else rb"\2"
    if error := _find_error(x, whole_text, group):
        raise ExpressionError(f"the pattern is invalid ({error})")

    def extract(array: pa.Array) -> pa.Array:
        matches = pc.replace_substring_regex(array, whole_text, group)
        return pc.if_else(pc.match_substring_regex(array, regex), matches, pa.scalar(None, array.type))

    return apply_arrow_function(extract, x.dtype, x, read_as=x.dtype)


def _parse_pattern(x: Term, pattern: Term) -> bytes:
    require_dtype(BINARY_DTYPES, x)
    regex = get_constant_bytes(pattern, "the pattern")
    if error := _find_error(x, regex, b""):
        raise ExpressionError(
            f"the pattern is invalid ({error}); the syntax is RE2's, which has no lookaround and no backreferences"
        )
    return regex


def _find_error(x: Term, regex: bytes, replacement: bytes) -> str:
    try:
        pc.replace_substring_regex(
            pa.array([""], pa.string() if x.dtype == "string" else pa.binary()), regex, replacement
        )
    except pa.ArrowInvalid as error:
        return str(error)[:200]
    return ""
