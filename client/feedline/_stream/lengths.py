"""The size of a rank's batches and the length of its stream, computed without opening the stream."""

from feedline._stream.receiver import Tail
from feedline._wire.info import DatasetInfo
from feedline.errors import InvalidArgumentError

_MAX_BATCH_SIZE = 2**62


def split_global_batch(global_batch_size: int, world_size: int, has_final_batch: bool) -> int:
    """Returns the batch size of each rank. Raises InvalidArgumentError if `global_batch_size` cannot be applied."""
    if not has_final_batch:
        raise InvalidArgumentError(
            "global_batch_size replaces the size of the final batch, but the last node is not a batch; "
            "end the pipeline with batch(), of any size"
        )
    if not 0 < global_batch_size <= _MAX_BATCH_SIZE:
        raise InvalidArgumentError(f"global_batch_size is {global_batch_size}; it must be between 1 and 2^62")
    if global_batch_size % world_size:
        raise InvalidArgumentError(
            f"global_batch_size is {global_batch_size}; it must be a multiple of world_size, which is {world_size}"
        )
    return global_batch_size // world_size


def count_elements(
    info: DatasetInfo, rank: int, world_size: int, tail: Tail | None, global_batch_size: int | None
) -> int:
    """Returns the number of elements that `rank` gets in a whole epoch. Raises TypeError if it is infinite or unknown.

    With `global_batch_size`, `info` must come from `describe(plan=True)`, which fills in `row_count` for any version.
    """
    element_count = info.cardinality
    if not isinstance(element_count, int):
        raise TypeError(f"the length of {info.name!r} is {element_count}")
    if global_batch_size is not None:
        batch_size = split_global_batch(global_batch_size, world_size, has_final_batch=info.batch_size is not None)
        if info.row_count is None:
            raise TypeError(f"the length of {info.name!r} is unknown, because the server is too old; upgrade it")
        if info.drop_remainder or tail == "drop":
            return info.row_count // global_batch_size
        element_count = -(-info.row_count // batch_size)
    first_index = {"pad": 0, "drop": world_size - 1}.get(tail or "", rank)
    return len(range(first_index, element_count, world_size))
