"""The two steps of reading a record format: finding the boundaries of records in a buffer, and decoding them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from feedline.errors import DataLossError, FeedlineError, InvalidArgumentError
from feedline_server.kernels.jit import ByteArray, Int64Array

#: The maximum number of records that one call of a `RecordSplitter` returns.
MAX_RECORDS_PER_CALL = 1 << 17


class RecordBoundaries(NamedTuple):
    """The complete records at the start of a buffer. All offsets are relative to the buffer."""

    starts: Int64Array
    stops: Int64Array
    #: The offset at which the search for the next record begins.
    consumed_bytes: int
    #: Why no further record can be found. Empty if there is no error.
    error_message: str = ""
    error_offset: int = 0
    #: InvalidArgumentError if the input is ambiguous or unsupported, so that on_error="skip" does not drop it.
    error_type: type[FeedlineError] = DataLossError


#: Takes a buffer that begins at a record boundary, and whether the file ends with that buffer.
type RecordSplitter = Callable[[ByteArray, bool], RecordBoundaries]
#: Takes a buffer and the starts and stops of its records. Raises DataLossError for a corrupt record, and
#: InvalidArgumentError for one that does not match the schema. Users only see errors from calls with a single record.
type RecordDecoder[T] = Callable[[ByteArray, Int64Array, Int64Array], T]


class FileLayout[T](NamedTuple):
    """The offset of a file's first record, and the functions that split and decode its records."""

    data_offset: int
    split: RecordSplitter
    decode: RecordDecoder[T]


def decode_with_bisection[T](
    decode: RecordDecoder[T], data: ByteArray, starts: Int64Array, stops: Int64Array
) -> Iterator[tuple[int, T | FeedlineError]]:
    """Yields, in order, each decoded run of valid records and each invalid record's error, with its start offset."""
    if not len(starts):
        return
    try:
        result: T | FeedlineError = decode(data, starts, stops)
    except (DataLossError, InvalidArgumentError) as error:
        result = error.with_traceback(None)
    if isinstance(result, FeedlineError) and (middle := len(starts) // 2):
        yield from decode_with_bisection(decode, data, starts[:middle], stops[:middle])
        yield from decode_with_bisection(decode, data, starts[middle:], stops[middle:])
    else:
        yield int(starts[0]), result
