"""Assigns elements to ranks.

There is one global order of rows. Counted from the stream's start position, element `e` consists of the `batch_size`
rows from `e * batch_size`, and step `s` gives element `s * world_size + rank` to each rank.
"""

from typing import NamedTuple

import numpy as np

from feedline._stream.lengths import split_global_batch
from feedline._wire.info import INFINITE
from feedline.errors import InvalidArgumentError
from feedline.v1.service_pb2 import TAIL_DROP, TAIL_PAD, TAIL_UNSPECIFIED, Tail
from feedline.v1.transports_pb2 import Stripe
from feedline_server.execution.batcher import count_batches
from feedline_server.execution.cursor import check_index, count_strided_rows
from feedline_server.execution.properties import Volatility
from feedline_server.kernels.jit import Int64Array
from feedline_server.planner.builder import Plan
from feedline_server.streaming.tail_padding import VALID_COLUMN


class ShardOptions(NamedTuple):
    """Selects the elements that one reader gets."""

    rank: int = 0
    world_size: int = 1
    tail: Tail = TAIL_UNSPECIFIED
    #: The maximum number of steps.
    limit: int | None = None
    #: Whether elements get the column of tail="pad" although `tail` is another policy.
    forces_valid_column: bool = False
    #: If set, the plan is indexed, and only these steps are sent.
    stripe: Stripe | None = None

    @property
    def is_last_rank(self) -> bool:
        return self.rank == self.world_size - 1

    def get_element_indices(self, first_step: int, step_count: int) -> Int64Array:
        check_index((first_step + step_count) * self.world_size)
        return np.arange(first_step, first_step + step_count) * self.world_size + self.rank

    def count_steps(self, element_count: int | None) -> int | None:
        """Returns how many elements this rank gets, given the number for all ranks. None means unknown or infinite."""
        if element_count is None:
            return self.limit
        # A padded step exists if the first rank has an element in it, and a complete step if the last rank has one.
        rank = 0 if self.tail == TAIL_PAD else self.world_size - 1 if self.tail == TAIL_DROP else self.rank
        return count_strided_rows(element_count, rank, self.world_size, self.limit)


def apply_global_batch_size(plan: Plan, shard: ShardOptions, global_batch_size: int) -> tuple[Plan, ShardOptions]:
    """Returns the plan and options with which each step is one batch of `global_batch_size` rows, split over the ranks.

    The steps are the same for every world size, so drop_remainder and tail="drop" both drop a partial global batch.
    """
    batch_size = split_global_batch(global_batch_size, shard.world_size, has_final_batch=plan.final_batch is not None)
    assert plan.final_batch is not None
    drop_remainder = plan.final_batch.spec.drop_remainder or shard.tail == TAIL_DROP
    if drop_remainder:
        shard = shard._replace(tail=TAIL_DROP, forces_valid_column=shard.tail == TAIL_PAD)
    return plan.with_batch_size(batch_size, drop_remainder), shard


def check_shard(shard: ShardOptions, plan: Plan, start_row: int) -> None:
    """Raises InvalidArgumentError if the ranks could disagree on the rows, or on the number of steps."""
    if shard.rank >= shard.world_size:
        raise InvalidArgumentError(f"rank is {shard.rank}; it must be below world_size, which is {shard.world_size}")
    if (stripe := shard.stripe) and not (stripe.index < stripe.stripe_count and stripe.step_count):
        raise InvalidArgumentError("stripe.index must be below stripe.stripe_count, and stripe.step_count at least 1")
    if shard.world_size == 1:
        return
    if Volatility.ROWS in plan.output.properties.volatility:
        raise InvalidArgumentError(
            "the dataset reads a table that may change, so ranks would not agree on its rows; "
            "give its scans and lookups as_of=, or read it with world_size=1"
        )
    row_count = plan.row_node.cardinality
    if shard.tail != TAIL_UNSPECIFIED or row_count is INFINITE:
        return
    element_count = max(row_count - start_row, 0) if isinstance(row_count, int) else None
    if element_count is not None and (batch := plan.final_batch):
        element_count = count_batches(element_count, batch.spec.size, batch.spec.drop_remainder)
    if element_count is None or element_count % shard.world_size:
        raise InvalidArgumentError(
            f"{'an unknown number of' if element_count is None else element_count} elements are left for "
            f"{shard.world_size} ranks, so the stream can end in the middle of a step; choose tail='pad' "
            f"(padding rows, marked in {VALID_COLUMN!r}), tail='drop' or tail='uneven'"
        )
