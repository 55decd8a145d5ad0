"""Sparse tensors in coordinate form, and SciPy's .npz files."""

import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import Array, ColumnType, format_shape
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import (
    BinaryColumn,
    ListColumn,
    NumericColumn,
    TensorColumn,
    make_uniform_lists,
)
from feedline_server.columnar.tensors import column_from_array, get_dtype_name
from feedline_server.formats.signatures import create_unsupported_error, reject_other_format_on_error
from feedline_server.fs.file import File
from feedline_server.kernels.jit import Int64Array
from feedline_server.runtime.reservation import Reservation


class SparseRows:
    """A sparse tensor in memory, sliced along its first dimension."""

    def __init__(self, indices: Array, dtype: str, values: NumericColumn | BinaryColumn, shape: Sequence[int]) -> None:
        """Raises InvalidArgumentError if `indices` does not have one coordinate within `shape` for each value."""
        _validate_entries(indices, values, shape)
        indices = indices.astype(np.int64, copy=False)
        if (indices[1:, 0] < indices[:-1, 0]).any():
            order = np.argsort(indices[:, 0], kind="stable")
            indices, values = indices[order], values.take(order)
        first_entries = np.flatnonzero(np.diff(indices[:, 0], prepend=-1))
        #: If most rows are empty, only these rows are stored. The last is an empty row that represents all others.
        self._stored_rows: Int64Array | None = np.append(indices[first_entries, 0], shape[0])
        offsets = np.append(first_entries, [len(values)] * 2)
        if shape[0] <= 2 * len(values):
            self._stored_rows, offsets = None, np.searchsorted(indices[:, 0], np.arange(shape[0] + 1))
        self._dims = np.array(shape[1:], np.int64)
        self._values = ListColumn(offsets, values)
        self._coordinates = ListColumn(offsets * len(self._dims), NumericColumn(indices[:, 1:].ravel()))
        self.schema = {"value": ColumnType(dtype, tuple(shape[1:]), "sparse")}
        self.row_count, self.nbytes = shape[0], self._values.nbytes + self._coordinates.nbytes

    def take(self, indices: Int64Array) -> Block:
        stored_indices = indices
        if self._stored_rows is not None:
            stored_indices = np.searchsorted(self._stored_rows, indices)
            stored_indices[self._stored_rows[stored_indices] != indices] = len(self._stored_rows) - 1
        stored = Block(len(self._values), {"values": self._values, "coordinates": self._coordinates})
        values, coordinates = stored.take(stored_indices).columns.values()
        assert isinstance(values, ListColumn)
        assert isinstance(coordinates, ListColumn)
        dims = make_uniform_lists(np.tile(self._dims, (len(indices), 1)))
        return Block(len(indices), {"value": TensorColumn(dims, values, coordinates)})


def _validate_entries(indices: Array, values: NumericColumn | BinaryColumn, shape: Sequence[int]) -> None:
    if not shape or min(shape) < 0:
        raise InvalidArgumentError(
            f"dense_shape is {format_shape(shape)}; it needs at least one dimension, and none may be negative"
        )
    if len(values.shape) != 1:
        raise InvalidArgumentError(f"values has shape {format_shape(values.shape)}; it must have one dimension")
    if indices.shape != (len(values), len(shape)):
        raise InvalidArgumentError(
            f"indices has shape {format_shape(indices.shape)}; for {len(values)} values and a dense_shape of rank "
            f"{len(shape)} it must be [{len(values)},{len(shape)}]"
        )
    is_out_of_bounds = (indices < 0) | (indices >= np.array(shape, np.int64))
    if is_out_of_bounds.any():
        entry = int(is_out_of_bounds.argmax()) // len(shape)
        raise InvalidArgumentError(
            f"entry {entry} has the index {indices[entry].tolist()}, outside dense_shape {format_shape(shape)}"
        )


def read_npz(file: File, reservation: Reservation) -> SparseRows:
    """Reads a file that scipy.sparse.save_npz wrote, and charges its memory to `reservation`."""
    with io.BufferedReader(file.open_stream(), 1 << 20) as stream, reject_other_format_on_error(file, "zip or npz"):
        try:
            # Coordinates become int64 and are copied once while they are grouped by row.
            reservation.resize(6 * sum(member.file_size for member in zipfile.ZipFile(stream).infolist()))
            with np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
                indices, values, shape = _read_entries(arrays)
            rows = SparseRows(indices, get_dtype_name(values.dtype, file.path), column_from_array(values), shape)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{file.path}: {error}") from None
        except RuntimeError as error:  # From zipfile, for encryption or an unknown compression method.
            raise create_unsupported_error(file.path, error) from None
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, TypeError, IndexError, MemoryError) as error:
            raise DataLossError(f"{file.path} is corrupt or is not a .npz file: {error}") from None
    reservation.resize(rows.nbytes)
    return rows


def _read_entries(arrays: Mapping[str, Array]) -> tuple[Array, Array, list[int]]:
    """Returns the coordinates, values and shape of any format that SciPy saves, in their stored order."""
    try:
        format_name, data, shape = arrays["format"].astype(str).item(), arrays["data"], [*map(int, arrays["shape"])]
        if format_name == "coo":
            axes = [*arrays["coords"]] if "coords" in arrays else [arrays["row"], arrays["col"]]
        elif format_name == "dia":
            diagonals, columns = np.nonzero(data)
            rows = columns - arrays["offsets"][diagonals]
            is_in_bounds = (rows >= 0) & (rows < shape[0]) & (columns < shape[1])
            axes, data = [rows[is_in_bounds], columns[is_in_bounds]], data[diagonals, columns][is_in_bounds]
        elif format_name in ("csr", "csc", "bsr"):
            minor, counts = arrays["indices"], np.diff(arrays["indptr"])
            if (counts < 0).any() or counts.sum() != len(minor):
                raise InvalidArgumentError(f"indptr does not divide its {len(minor)} indices into rows")
            major = np.repeat(np.arange(len(counts)), counts)
            axes = [minor] if len(shape) == 1 else [minor, major] if format_name == "csc" else [major, minor]
            if format_name == "bsr":
                block, row, column = np.indices(data.shape).reshape(3, -1)
                axes = [
                    major[block] * data.shape[1] + row,
                    minor[block].astype(np.int64) * data.shape[2] + column,
                ]
                data = data.ravel()
        else:
            raise InvalidArgumentError(f"its format is {format_name!r}; save it as csr or coo")
    except KeyError:
        raise InvalidArgumentError(f"it holds {sorted(arrays)}, not what scipy.sparse.save_npz writes") from None
    return np.column_stack(axes).astype(np.int64, casting="same_kind"), data, shape
