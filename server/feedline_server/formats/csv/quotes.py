"""Rejects CSV records whose quotes may be plain text, if the spec does not set `quote`."""

from feedline.errors import DataLossError, InvalidArgumentError
from feedline_server.formats.csv.fields import AMBIGUOUS_QUOTES, Dialect
from feedline_server.formats.csv.tokenizer import count_delimiters
from feedline_server.formats.records.boundaries import RecordDecoder
from feedline_server.formats.text.lines import CR, LF
from feedline_server.formats.text.values import NOT_UTF8
from feedline_server.kernels.jit import ByteArray, Int64Array, kernel
from feedline_server.kernels.simd import find_any_byte

QUOTED_ROWS = f"a quoted field spans lines that each form a complete row; {AMBIGUOUS_QUOTES}"


def is_quoting_conventional(dialect: Dialect) -> bool:
    """Many writers of tab- and pipe-separated files do not quote, so their fields may begin with a literal quote."""
    return dialect.delimiter in ",; "


def add_quote_check[T](decode: RecordDecoder[T], dialect: Dialect, width: int, skips_errors: bool) -> RecordDecoder[T]:
    """Wraps `decode` so that ambiguous quotes raise InvalidArgumentError, which on_error="skip" does not drop."""
    is_conventional, delimiter = is_quoting_conventional(dialect), ord(dialect.delimiter)
    if is_conventional and not skips_errors:
        return decode

    def decode_checked(data: ByteArray, starts: Int64Array, stops: Int64Array) -> T:
        if not is_conventional and width > 1 and _has_unquoted_rows(data, starts, stops, delimiter, width, 2):
            raise InvalidArgumentError(QUOTED_ROWS)
        try:
            return decode(data, starts, stops)
        except DataLossError as error:
            record = data[starts[0] : stops[0]].tobytes()
            if len(starts) > 1 or str(error) == NOT_UTF8 or b'"' not in record:
                raise
            if _has_unquoted_rows(data, starts, stops, delimiter, width, 1):
                remedy = AMBIGUOUS_QUOTES
            elif b'\\"' in record and not dialect.escape:
                remedy = "pass escape='\\\\' if a backslash escapes quotes, or quote='\"' if the row is corrupt"
            else:
                raise
            raise InvalidArgumentError(f"the row's quotes do not enclose whole fields; {remedy}") from None

    return decode_checked


@kernel
def _has_unquoted_rows(
    data: ByteArray, starts: Int64Array, stops: Int64Array, delimiter: int, width: int, min_lines: int
) -> bool:
    """Whether some record has at least `min_lines` lines, each with `width` fields if quotes are ignored."""
    for index, start in enumerate(starts):
        stop = stops[index]
        if min_lines > 1 and find_any_byte(data, start, LF, CR, CR) + 2 >= stop:
            continue
        line_count, is_table = 0, True
        while start < stop and is_table:
            end = min(find_any_byte(data, start, LF, CR, CR), stop)
            line_count += end > start
            is_table, start = end == start or count_delimiters(data, start, end, delimiter) + 1 == width, end + 1
        if is_table and line_count >= min_lines:
            return True
    return False
