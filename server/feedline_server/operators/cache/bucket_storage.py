"""A cache store in a bucket. Objects that are read densely are kept in the range cache."""

import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from obstore.exceptions import AlreadyExistsError, GenericError, PreconditionError

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import FeedlineError
from feedline.schema import Array
from feedline_server.common.settings import KIB, Settings
from feedline_server.fs.bucket import Bucket
from feedline_server.fs.data_roots import split_url
from feedline_server.fs.object_file import read_merged_ranges
from feedline_server.fs.range_cache import RangeCache, get_range_cache
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.operators.cache.storage import LEASE_TIMEOUT_SECONDS, Lease, RangeRequest, Storage, StoredObject
from feedline_server.runtime.concurrent_io import map_concurrently
from feedline_server.runtime.scheduler import blocking

if TYPE_CHECKING:
    from obstore import GetOptions

#: A reader that needs this much of an object is presumed to be sequential, so the whole object is fetched.
_MIN_SEQUENTIAL_BYTES = 512 * KIB
#: Smaller objects, such as leases, are not added to the range cache when they are written.
_MIN_CACHED_BYTES = KIB


class BucketStorage(Storage):
    def __init__(self, location: str, settings: Settings) -> None:
        super().__init__(location)
        bucket_url, prefix = split_url(location)
        self._bucket, self._prefix = Bucket(bucket_url), prefix and prefix + "/"
        self._settings = settings
        #: By name. Incrementing a generation invalidates the object's copy in the range cache.
        self._generations = Counter[str]()

    @property
    def _range_cache(self) -> RangeCache:
        return get_range_cache(self._settings.cache_dir, self._settings.bucket_cache_bytes)

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes | None:
        if size is None:  # The caller is verifying the object, so the next reader must get the same bytes.
            self._generations[name] += 1
        data = self._get_object(name, start, size)
        return None if data is None else data.tobytes()

    def read_ranges(self, request: RangeRequest) -> tuple[ByteArray, Array]:
        offsets = lengths_to_offsets(request.sizes)[request.bounds]
        out = np.empty(offsets[-1], np.uint8)
        fits_range_cache = request.working_set_bytes <= self._range_cache.capacity

        def read_object(index: int) -> bool:
            ranges, target = slice(*request.bounds[index : index + 2]), out[offsets[index] : offsets[index + 1]]
            is_whole = fits_range_cache or len(target) >= _MIN_SEQUENTIAL_BYTES
            with suppress(EOFError):
                target[:] = self._read_object(
                    request.names[index], request.starts[ranges], request.sizes[ranges], is_whole
                )
                return True
            return False

        return out, ~np.array(map_concurrently(read_object, range(len(request.names))))

    @blocking()
    def write(self, name: str, data: bytes) -> None:
        self._put_object(name, data)
        self._generations[name] += 1
        if len(data) >= _MIN_CACHED_BYTES:
            self._range_cache.put(self._get_cache_key(name), np.frombuffer(data, np.uint8))

    @blocking()
    def delete(self, name: str) -> None:
        with self._bucket.translate_errors("delete", self._prefix + name), suppress(FileNotFoundError):
            self._bucket.client.delete(self._prefix + name)

    def clear(self, directory: str) -> None:
        map_concurrently(self.delete, [f"{directory}/{stored.name}" for stored in self.list_objects(directory)])

    def list_objects(self, directory: str) -> Iterator[StoredObject]:
        prefix = self._prefix + directory
        with self._bucket.translate_errors("list", prefix):
            for page in self._bucket.client.list(prefix, chunk_size=1000):
                for entry in page:
                    name = entry["path"].removeprefix(prefix + "/")
                    yield StoredObject(name, entry["size"], entry["last_modified"].timestamp())

    def list_directories(self) -> list[str]:
        entries = self._bucket.list_objects(self._prefix.rstrip("/"), recursive=False)
        return [*{key.removeprefix(self._prefix) for key, size, _ in entries if size is None}]

    @blocking()
    def acquire_lease(self, directory: str) -> Lease | None:
        name = f"{directory}/lease"
        condition: Any = "create"
        if metadata := self._bucket.head_object(self._prefix + name):
            if time.time() < metadata["last_modified"].timestamp() + LEASE_TIMEOUT_SECONDS:
                return None
            condition = {field: value for field, value in metadata.items() if field in ("e_tag", "version") and value}
        return _ObjectLease(self, name) if self._put_object(name, _make_lease_contents(), condition) else None

    def _read_object(self, name: str, starts: Int64Array, sizes: Int64Array, is_whole: bool) -> ByteArray:
        """Returns the concatenated ranges. Raises EOFError if the object is missing or too short."""
        cache_key = self._get_cache_key(name)

        def fetch_bytes(start: int = 0, stop: int | None = None) -> ByteArray:
            data = self._get_object(name, start, stop and stop - start)
            if data is None or start + len(data) < (stop or 0):
                raise EOFError
            return data

        def read_cached_bytes(start: int, stop: int) -> ByteArray:
            data = np.empty(stop - start, np.uint8)
            return data if self._range_cache.read_into(cache_key, start, data) else fetch_bytes(start, stop)

        if is_whole:
            self._range_cache.fetch_entry(cache_key, fetch_bytes)
        if cache_key in self._range_cache:
            return read_merged_ranges(read_cached_bytes, starts, sizes, is_concurrent=False)
        return read_merged_ranges(fetch_bytes, starts, sizes)

    def _get_cache_key(self, name: str) -> Hashable:
        return self, name, self._generations[name]

    def _get_object(self, name: str, start: int, size: int | None) -> ByteArray | None:
        options: GetOptions = {} if size is None else {"range": (start, start + size)}

        def send_request() -> ByteArray:
            try:
                return np.frombuffer(memoryview(self._bucket.client.get(path, options=options).bytes()), np.uint8)
            except GenericError as error:
                if "416 Range" not in str(error):
                    raise
                return np.empty(0, np.uint8)

        return self._bucket.read_if_exists(path := self._prefix + name, send_request)

    def _put_object(self, name: str, data: bytes, condition: Any = "overwrite") -> bool:
        """Returns False if `condition` does not hold."""
        with self._bucket.translate_errors("write", path := self._prefix + name):
            try:
                self._bucket.client.put(path, data, mode=condition, use_multipart=False)
            except AlreadyExistsError, PreconditionError:
                return False
            except FileNotFoundError:
                if isinstance(condition, str):  # Then it is the bucket that is missing.
                    raise
                return False
        return True


def _make_lease_contents() -> bytes:
    """Returns contents that give the object a new ETag."""
    return b"%d" % time.time_ns()


class _ObjectLease:
    def __init__(self, storage: BucketStorage, name: str) -> None:
        self._storage, self._name = storage, name

    def renew(self) -> None:
        with suppress(FeedlineError):
            self._storage.write(self._name, _make_lease_contents())

    def release(self) -> None:
        with suppress(FeedlineError):  # It then expires.
            self._storage.delete(self._name)
