"""The byte ranges that pinned checksums cover. Changing a constant here changes fingerprints."""

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.v1.store_pb2 import Pins
from feedline_server.fs.data_roots import is_url
from feedline_server.fs.hub_urls import is_hub_url
from feedline_server.kernels.crc32c import compute_crc32c
from feedline_server.kernels.jit import ByteArray, Int64Array, kernel

#: Sources up to this size are checksummed completely. In a larger source, each file is sampled.
MAX_WHOLE_SOURCE_BYTES = 256 << 20
#: A source with more objects is pinned by ETags instead of checksums, each of which would take a request.
MAX_CHECKSUMMED_OBJECTS = 2048
_SAMPLE_BYTES = 4 << 10
#: A file has one sample for each MiB, up to this many.
_MAX_SAMPLES = 4


def is_pinned_by_etag(pins: Pins) -> bool:
    return is_hub_url(pins.base) or (len(pins.names) > MAX_CHECKSUMMED_OBJECTS and is_url(pins.base))


def get_covered_sizes(pins: Pins) -> Int64Array:
    """Returns the number of bytes of each file that its checksum covers."""
    file_sizes = np.array(pins.sizes, np.int64)
    if is_pinned_by_etag(pins):
        return np.zeros_like(file_sizes)
    if file_sizes.sum() <= MAX_WHOLE_SOURCE_BYTES:
        return file_sizes
    sample_counts: Int64Array = np.clip(file_sizes >> 20, 1, _MAX_SAMPLES)
    return file_sizes.clip(max=_SAMPLE_BYTES * sample_counts)


def get_covered_ranges(file_sizes: Int64Array, covered_sizes: Int64Array) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Returns the bounds of each file's ranges, and the ranges' starts and sizes. Samples are evenly spaced."""
    counts = np.where(covered_sizes == file_sizes, 1, np.maximum(covered_sizes // _SAMPLE_BYTES, 1))
    bounds = lengths_to_offsets(counts)
    range_indices = np.arange(bounds[-1]) - np.repeat(bounds[:-1], counts)
    sizes, strides = np.repeat(covered_sizes // counts, counts), np.repeat(file_sizes // counts, counts)
    return bounds, range_indices * strides + (strides - sizes) // 2, sizes


@kernel
def compute_checksums(data: ByteArray, offsets: Int64Array) -> Int64Array:
    """Returns the CRC-32C of the bytes between each pair of consecutive `offsets`."""
    checksums = np.empty(len(offsets) - 1, np.int64)
    for index in range(len(checksums)):
        checksums[index] = compute_crc32c(data, offsets[index], offsets[index + 1])
    return checksums
