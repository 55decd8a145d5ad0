"""Decides which rows of a global batch each process reads, and builds global arrays from those rows."""

import itertools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from feedline._wire.values import Element
from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, Array, ColumnType, Schema


def create_default_sharding() -> NamedSharding:
    """Splits the rows over all devices, so that the rows of each process are consecutive."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return NamedSharding(Mesh(np.array(devices), ("data",)), PartitionSpec("data"))


def find_rank_batch_size(global_batch_size: int, row_ranges: Collection[range]) -> int:
    """Returns the smallest divisor of `global_batch_size` such that no range crosses one of its multiples."""
    return next(
        size
        for size in itertools.count(max(map(len, row_ranges)))
        if global_batch_size % size == 0 and all(rows[0] // size == rows[-1] // size for rows in row_ranges)
    )


class BatchLayout:
    """Each process reads the one rank that has all rows of its devices. Processes with the same rows share a rank."""

    def __init__(self, sharding: NamedSharding, global_batch_size: int, schema: Schema) -> None:
        """Raises InvalidArgumentError unless every column of `schema` can be a global array with `sharding`."""
        if not isinstance(sharding, NamedSharding):
            raise InvalidArgumentError(
                f"sharding is a {type(sharding).__name__}; it must be a jax.sharding.NamedSharding, such as "
                "NamedSharding(mesh, PartitionSpec('data'))"
            )
        self._global_batch_size = global_batch_size
        #: By number of dimensions. A column ignores the entries of the PartitionSpec that it has no dimension for.
        self._shardings = [
            sharding.update(spec=PartitionSpec(*sharding.spec[:ndim])) for ndim in range(len(sharding.spec) + 1)
        ]
        self._check_divisible((global_batch_size,), f"a global batch of {global_batch_size} rows")
        row_ranges = self._get_row_ranges()
        #: The indices of the processes that have a device in the sharding, in ascending order.
        self.process_indices = sorted(row_ranges)
        if jax.process_index() not in row_ranges:
            raise InvalidArgumentError(f"the sharding has no device of process {jax.process_index()}")
        self._batch_size = find_rank_batch_size(global_batch_size, row_ranges.values())
        self.rank = row_ranges[jax.process_index()].start // self._batch_size
        self.world_size = global_batch_size // self._batch_size
        for name, column_type in schema.items():
            self._check_column(name, column_type)

    def build_arrays(self, element: Element) -> dict[str, jax.Array]:
        """Starts the copies of this rank's `element` to the local devices, and returns the global arrays."""
        return {name: self._build_array(name, rows) for name, rows in element.items()}

    def _build_array(self, name: str, local_rows: Array) -> jax.Array:
        if len(local_rows) != self._batch_size:
            raise InvalidArgumentError(
                f"column {name!r} has {len(local_rows)} rows in this batch, but a global array needs "
                f"{self._batch_size} from this process; pass tail='pad' or tail='drop'"
            )
        local_rows, first_row = _narrow_integers(name, local_rows), self.rank * self._batch_size

        def get_shard(index: Any) -> Array:
            start, stop, _ = index[0].indices(self._global_batch_size)
            shard: Array = local_rows[start - first_row : stop - first_row, *index[1:]]
            return shard

        shape = (self._global_batch_size, *local_rows.shape[1:])
        return jax.make_array_from_callback(shape, self._get_sharding(len(shape)), get_shard)

    def _get_sharding(self, ndim: int) -> NamedSharding:
        return self._shardings[min(ndim, len(self._shardings) - 1)]

    def _get_row_ranges(self) -> dict[int, range]:
        """Returns, by process index, the smallest range that covers the rows of the process's devices."""
        row_ranges: dict[int, range] = {}
        for device, (row_slice,) in self._get_sharding(1).devices_indices_map((self._global_batch_size,)).items():
            rows = range(self._global_batch_size)[row_slice]
            earlier_rows = row_ranges.get(device.process_index, rows)
            row_ranges[device.process_index] = range(
                min(rows.start, earlier_rows.start), max(rows.stop, earlier_rows.stop)
            )
        return row_ranges

    def _check_column(self, name: str, column_type: ColumnType) -> None:
        description, shape = f"column {name!r} is {column_type}", column_type.shape
        if column_type.dtype in BINARY_DTYPES:
            raise InvalidArgumentError(f"{description}, and JAX has no arrays of text; drop it with select()")
        if column_type.layout != "dense" or shape is None:
            raise InvalidArgumentError(
                f"{description}, but a JAX array is dense; pad it with batch(pad=, pad_to=), or drop it with select()"
            )
        if not shape:
            raise InvalidArgumentError(
                f"{description}, so it has no rows to shard; batch without padding_free=, which varies the shapes"
            )
        dims = [dim for dim in shape[1:] if dim is not None]
        if len(dims) == len(shape) - 1:
            self._check_divisible((self._global_batch_size, *dims), f"column {name!r}")
        elif self.world_size > 1:
            raise InvalidArgumentError(
                f"{description}, so its shape could differ between processes; give it a fixed shape, for example "
                "with batch(pad=, pad_to=) or pack(), or drop it with select()"
            )

    def _check_divisible(self, shape: tuple[int, ...], description: str) -> None:
        try:
            self._get_sharding(len(shape)).shard_shape(shape)
        except ValueError as error:
            raise InvalidArgumentError(f"the sharding cannot split {description} evenly: {error}") from None


def _narrow_integers(name: str, array: Array) -> Array:
    """Converts 64-bit integers to the 32 bits that JAX uses by default. JAX itself would wrap them without an error."""
    if array.dtype.kind not in "iu" or (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
        return array
    narrowed = array.astype(dtype)
    if not (is_equal := narrowed == array).all():
        raise InvalidArgumentError(
            f"column {name!r} has the value {array[~is_equal][0]}, which does not fit JAX's default {dtype}; "
            "call jax.config.update('jax_enable_x64', True), or drop the column with select()"
        )
    return narrowed
