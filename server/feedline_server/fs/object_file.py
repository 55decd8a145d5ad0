"""An object in a bucket. Its version is its ETag, and every request after the first is conditional on that.

Reads go through the range cache in aligned ranges, which are fetched concurrently and prefetched for a sequential
reader. Small scattered reads of a source that exceeds the cache bypass it, since they would fetch far more than they
use.
"""

import functools
import time
from collections.abc import Callable, Hashable
from itertools import starmap
from typing import TYPE_CHECKING

import numpy as np
from obstore.exceptions import GenericError, PreconditionError

from feedline.errors import FeedlineError
from feedline_server.columnar.grouping import group_indices
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.file import File, FileVersionTable, get_etag_version
from feedline_server.fs.range_cache import get_range_cache
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.kernels.memory import copy_ranges
from feedline_server.runtime.concurrent_io import MAX_CONCURRENT_REQUESTS, map_concurrently
from feedline_server.runtime.prefetch import OrderedPrefetcher
from feedline_server.runtime.scheduler import blocking, io_pool

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

RANGE_BYTES = 1 << 20
#: How long `check_version` relies on the last response. Bytes that were read under the ETag stay valid.
ETAG_TTL_SECONDS = 10.0
_MAX_PREFETCHED_RANGES = 16
#: Fetching a gap of this size costs less than another request.
_MAX_GAP_BYTES = 64 << 10
#: The number of sequential readers of one object, such as the columns of a Parquet file, that are tracked.
_MAX_SEQUENTIAL_SPANS = 64


class ObjectFile(File):
    def __init__(
        self,
        path: str,
        size: int,
        version_table: FileVersionTable,
        file_index: int,
        roots: DataRoots,
        fits_range_cache: bool,
    ) -> None:
        """`fits_range_cache` is whether the cache can hold all files of the source."""
        super().__init__(path, size, version_table, file_index)
        self._bucket, self._object_key = roots.locate_object(path)
        self._cache = get_range_cache(roots.settings.cache_dir, roots.settings.bucket_cache_bytes)
        self._fits_range_cache = fits_range_cache
        self._etag: str | None = None
        self._validation_time = 0.0
        #: The start and end of each recent sequence of consecutive reads.
        self._sequential_spans: tuple[tuple[int, int], ...] = ()

    @property
    def cache_key(self) -> Hashable:
        if self._etag is None:
            self.revalidate()
        return self.path, self._etag

    def check_version(self) -> None:
        if self.has_changed or self._etag is None or time.monotonic() > self._validation_time + ETAG_TTL_SECONDS:
            self.revalidate()

    def revalidate(self) -> None:
        metadata = self._bucket.head_object(self._object_key)
        if metadata is None:
            raise self._record_change("is gone")
        self._validate_metadata(metadata)

    def read_ranges(self, starts: Int64Array, sizes: Int64Array) -> ByteArray:
        starts, sizes = self._validate_ranges(starts, sizes)
        if not len(starts):
            return np.empty(0, np.uint8)
        if self._etag is None and self.size <= RANGE_BYTES:  # One request returns both the ETag and the bytes.
            contents = self._get_bytes(0, self.size)
            self._cache.put((self.cache_key, 0), contents)
            return copy_ranges(contents, starts, sizes)
        end = int(starts[-1] + sizes[-1])
        sequential_bytes = self._record_read(int(starts[0]), end)
        segments = _split_into_segments(starts, sizes)
        touched_bytes = min(len(np.unique(segments[0])) * RANGE_BYTES, self.size)
        if not self._fits_range_cache and not sequential_bytes and 4 * sizes.sum() < touched_bytes:
            return self.read_uncached(starts, sizes)
        prefetch_bytes = min(sequential_bytes, _MAX_PREFETCHED_RANGES * RANGE_BYTES, self._cache.capacity // 8)
        out = self._read_cached(
            segments, range(-(-end // RANGE_BYTES), -(-min(end + prefetch_bytes, self.size) // RANGE_BYTES))
        )
        self.check_version()
        return out

    def read_uncached(self, starts: Int64Array, sizes: Int64Array) -> ByteArray:
        starts, sizes = self._validate_ranges(starts, sizes)
        if not len(starts):
            self.check_version()
            return np.empty(0, np.uint8)
        return read_merged_ranges(self._get_bytes, starts, sizes)

    def _validate_ranges(self, starts: Int64Array, sizes: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Returns the nonempty ranges. Raises if one is out of bounds."""
        starts, sizes = starts[sizes != 0], sizes[sizes != 0]
        if ((starts < 0) | (sizes < 0) | (sizes > self.size - starts)).any():
            raise FeedlineError(f"cannot read {self.path}: a range is outside its {self.size:,} bytes")
        return starts, sizes

    def _record_read(self, start: int, end: int) -> int:
        """Returns how many bytes were read sequentially up to `start`. It is a heuristic, so races are harmless."""
        spans = self._sequential_spans
        current = next((span for span in spans if -_MAX_GAP_BYTES <= start - span[1] < RANGE_BYTES), (start, start))
        self._sequential_spans = (
            (current[0], end),
            *(span for span in spans[: _MAX_SEQUENTIAL_SPANS - 1] if span is not current),
        )
        return max(start - current[0], 0)

    def _read_cached(self, segments: tuple[Int64Array, Int64Array, Int64Array], prefetched_ranges: range) -> ByteArray:
        range_indices, offsets, sizes = segments
        output_starts, cache_key = np.cumsum(sizes) - sizes, self.cache_key
        out = np.empty(int(sizes.sum()), np.uint8)

        def fetch_range(range_index: int) -> ByteArray | None:
            return self._cache.fetch_entry((cache_key, range_index), functools.partial(self._get_range, range_index))

        groups = group_indices(range_indices)
        needed = groups.keys.tolist()
        missing = dict.fromkeys(index for index in needed if (cache_key, index) not in self._cache)
        for index in prefetched_ranges:
            self._cache.prefetch_entry((cache_key, index), functools.partial(self._get_range, index))
        prefetcher = OrderedPrefetcher[ByteArray | None](io_pool, MAX_CONCURRENT_REQUESTS if len(missing) > 1 else 0)
        fetched = prefetcher.map_items(fetch_range, missing)
        for index, group in zip(needed, groups.split(), strict=True):
            data = next(fetched) if index in missing else None
            for offset, size, start in np.column_stack([offsets[group], sizes[group], output_starts[group]]).tolist():
                if data is None and not self._cache.read_into((cache_key, index), offset, out[start : start + size]):
                    data = self._get_range(index)
                if data is not None:
                    out[start : start + size] = data[offset : offset + size]
        return out

    def _get_range(self, range_index: int) -> ByteArray:
        return self._get_bytes(range_index * RANGE_BYTES, min((range_index + 1) * RANGE_BYTES, self.size))

    def _get_bytes(self, start: int, end: int) -> ByteArray:
        options: GetOptions = {"range": (start, end)}
        if self._etag:
            options["if_match"] = self._etag
        with self._bucket.translate_errors("read", self._object_key), blocking():
            try:
                result = self._bucket.client.get(self._object_key, options=options)
                self._validate_metadata(result.meta)
                return np.frombuffer(memoryview(result.bytes()), np.uint8)
            except PreconditionError:
                raise self._record_change() from None
            except FileNotFoundError:
                raise self._record_change("is gone") from None
            except GenericError as error:
                if "416 Range" in str(error):
                    raise self._record_change("is shorter than when it was pinned") from None
                raise

    def _validate_metadata(self, metadata: ObjectMeta) -> None:
        self._require_pinned_size(metadata["size"])
        etag = metadata["e_tag"]
        if not etag:
            raise FeedlineError(f"{self.path} has no ETag, so a change to it would go unnoticed; copy it elsewhere")
        self._require_pinned_version(get_etag_version(etag))
        self._etag = etag
        self._validation_time = time.monotonic()


def read_merged_ranges(
    get_bytes: Callable[[int, int], ByteArray], starts: Int64Array, sizes: Int64Array, is_concurrent: bool = True
) -> ByteArray:
    """Returns the concatenation of one or more ranges. Nearby ones share a call of `get_bytes(start, end)`."""
    order = np.argsort(starts)
    span_starts, span_stops = starts[order], np.maximum.accumulate((starts + sizes)[order])
    gap_indices = np.flatnonzero(span_starts[1:] > span_stops[:-1] + _MAX_GAP_BYTES)
    span_starts, span_stops = span_starts[np.r_[0, gap_indices + 1]], span_stops[np.r_[gap_indices, -1]]
    bounds = [*zip(span_starts.tolist(), span_stops.tolist(), strict=True)]
    spans = map_concurrently(lambda span: get_bytes(*span), bounds) if is_concurrent else [*starmap(get_bytes, bounds)]
    shifts = np.cumsum(span_stops - span_starts) - span_stops
    return copy_ranges(np.concatenate(spans), starts + shifts[np.searchsorted(span_starts, starts, "right") - 1], sizes)


def _split_into_segments(starts: Int64Array, sizes: Int64Array) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Splits byte ranges at multiples of RANGE_BYTES. Returns each segment's range index, offset in it, and size."""
    run_starts = np.flatnonzero(np.r_[True, starts[1:] != (starts + sizes)[:-1]])
    starts = starts[run_starts]
    ends = starts + np.add.reduceat(sizes, run_starts)
    counts = (ends - 1) // RANGE_BYTES - starts // RANGE_BYTES + 1
    range_indices = np.repeat(starts // RANGE_BYTES - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    offsets = np.maximum(np.repeat(starts, counts) - range_indices * RANGE_BYTES, 0)
    return (
        range_indices,
        offsets,
        np.minimum(np.repeat(ends, counts) - range_indices * RANGE_BYTES, RANGE_BYTES) - offsets,
    )
