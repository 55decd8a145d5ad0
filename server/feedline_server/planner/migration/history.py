"""Reads and updates NodeHistory messages. migration.proto describes their fields."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from feedline.errors import DataLossError
from feedline.v1.migration_pb2 import Cut, NodeHistory
from feedline_server.common.digest import copy_without_fields
from feedline_server.kernels.jit import Int64Array

LATEST_GENERATION = 2**32


class Generations(NamedTuple):
    """The generations under which one pass of a node ran: it began under `first`, and ended under `last`."""

    first: int = 0
    last: int = LATEST_GENERATION

    def select_cuts(self, history: NodeHistory) -> list[Cut]:
        """Returns the cuts that took effect during the pass."""
        return [cut for cut in history.cuts if self.first < cut.generation <= self.last]

    def find_next_cut(self, history: NodeHistory) -> Cut | None:
        """Returns the first cut after the pass. It describes the node as it was at the end of the pass."""
        return next((cut for cut in history.cuts if cut.generation > self.last), None)


def get_input_history(history: NodeHistory, input_index: int) -> NodeHistory:
    return history.inputs[input_index] if input_index < len(history.inputs) else NodeHistory()


def extend_history(
    history: NodeHistory, generation: int, inputs: Sequence[NodeHistory], cuts: Iterable[Cut] = ()
) -> NodeHistory:
    """Returns `history` after the migration `generation`, which has added `cuts` and left the histories `inputs`."""
    extended = copy_without_fields(history, "inputs")
    extended.last_generation = generation
    extended.inputs.extend(inputs)
    while extended.inputs and not extended.inputs[-1].last_generation:
        extended.inputs.pop()
    for cut in cuts:
        extended.cuts.append(cut)
        extended.cuts[-1].generation = generation
    return extended


def get_file_generations(history: NodeHistory, file_count: int) -> Int64Array:
    """Returns the generation that added each of a source's pinned files."""
    runs = np.array(history.file_runs or [0, file_count], np.int64)
    if len(runs) % 2 or runs[1::2].sum() != file_count:
        raise DataLossError(f"the position's history does not fit its {file_count:,} files; copy the whole position")
    return np.repeat(runs[::2], runs[1::2])


def encode_file_generations(generations: Int64Array) -> list[int]:
    """The inverse of `get_file_generations`."""
    starts = np.flatnonzero(np.diff(generations, prepend=-1))
    return [*np.column_stack([generations[starts], np.diff(starts, append=len(generations))]).ravel().tolist()]
