"""The phases of a mix: the ranges of its rows that have constant weights. A schedule or a migration begins a new one.

A phase that begins at row n uses the slots of its own MixSchedule from n on, and each input continues at its offset.
"""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from feedline_server.execution.cursor import MAX_INDEX
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.mix.schedule import MixSchedule

#: The tables of a schedule take up to 20 MB.
_MAX_CACHED_SCHEDULES = 4


class MixPhase(NamedTuple):
    start: int
    #: The inputs whose weight is not 0, and their quotas. The order of the inputs affects the order of the slots.
    input_indices: tuple[int, ...]
    quotas: tuple[int, ...]
    #: By input, the offset at which it counts as exhausted, because its later rows were added after this phase.
    row_limits: Mapping[int, int] = MappingProxyType({})


class MixTimeline:
    """The methods that compute offsets assume that no input is exhausted, so that each row is at its slot."""

    def __init__(self, phases: Sequence[MixPhase], input_count: int, seed: int) -> None:
        """`phases` ascend, and the first starts at row 0."""
        self.phases, self._input_count, self._seed = phases, input_count, seed
        self.starts = [phase.start for phase in phases]
        #: Returns the schedule of a phase's `quotas`.
        self.get_schedule = functools.lru_cache(_MAX_CACHED_SCHEDULES)(lambda quotas: MixSchedule(quotas, seed))
        used_inputs: dict[int, None] = {}
        #: For each phase, how many of `used_inputs` the phases before it read. The last entry is their total number.
        self.used_input_counts = [0]
        for phase in phases:
            used_inputs |= dict.fromkeys(phase.input_indices)
            self.used_input_counts.append(len(used_inputs))
        #: The inputs that any phase reads, in order of first use. Cursor states list them in this order.
        self.used_inputs = [*used_inputs]

    @functools.cached_property
    def _shifts(self) -> Int64Array:
        """For each phase and input, the input's offset minus the number of earlier slots that it has in that phase."""
        shifts = np.zeros((len(self.phases), self._input_count), np.int64)
        for index, start in enumerate(self.starts[1:], 1):
            offsets = shifts[index - 1] + self._count_slots(index - 1, start)
            shifts[index] = offsets - self._count_slots(index, start)
        return shifts

    def find_phase(self, row: int) -> int:
        """Returns the index of the phase that contains `row`."""
        return bisect_right(self.starts, row) - 1

    def get_stop(self, phase_index: int) -> int:
        return self.starts[phase_index + 1] if phase_index + 1 < len(self.starts) else MAX_INDEX

    def list_inputs_before(self, row: int) -> list[int]:
        """Returns those of `used_inputs` that belong to a phase with a row before `row`."""
        return self.used_inputs[: self.used_input_counts[bisect_left(self.starts, row)]]

    def count_input_rows(self, row: int) -> list[int]:
        """Returns, for each input, how many of the rows before `row` it provides."""
        index = self.find_phase(row)
        return [*(self._shifts[index] + self._count_slots(index, row)).tolist()]

    def locate_rows(self, phase_index: int, rows: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Returns each row's input, as an index in the phase's `input_indices`, and its index in that input."""
        phase = self.phases[phase_index]
        ordinals, input_rows = self.get_schedule(phase.quotas).locate_slots(rows)
        if phase_index:
            input_rows += self._shifts[phase_index, [*phase.input_indices]][ordinals]
        return ordinals, input_rows

    def find_first_missing_row(self, phase_index: int, input_lengths: Mapping[int, int]) -> int | None:
        """Returns the first row of a phase for which an input is exhausted, if any. The other inputs are infinite."""
        phase, is_last = self.phases[phase_index], phase_index + 1 == len(self.phases)
        stop_offsets = None if is_last else self.count_input_rows(self.get_stop(phase_index))
        rows = (
            self.get_schedule(phase.quotas).get_slot(ordinal, length - int(self._shifts[phase_index, index]))
            for ordinal, index in enumerate(phase.input_indices)
            if (length := input_lengths.get(index)) is not None
            if stop_offsets is None or length < stop_offsets[index]
        )
        return min(rows, default=None)

    def _count_slots(self, phase_index: int, slot: int) -> Int64Array:
        """Returns, for each input of the mix, how many of the slots before `slot` it has in a phase's schedule."""
        phase, counts = self.phases[phase_index], np.zeros(self._input_count, np.int64)
        counts[[*phase.input_indices]] = _compute_rows_before(phase.quotas, self._seed, slot)
        return counts


@functools.lru_cache(1 << 14)
def _compute_rows_before(quotas: tuple[int, ...], seed: int, slot: int) -> Int64Array:
    """It is cached because each migration of a state repeats the calls for the earlier ones."""
    return MixSchedule(quotas, seed).count_rows_before(slot)
