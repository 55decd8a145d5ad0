"""Infers from the order of opens whether a rank belongs to the same job as the ranks that opened before it.

Requests carry no job id. A job opens every rank equally often: once, or once for each process that reads that rank.
Each function takes the ranks of the opens, oldest first.
"""

import enum
from collections import Counter
from collections.abc import Sequence


class Decision(enum.Enum):
    #: Start at the launch's commit, although there is a newer one.
    JOIN = enum.auto()
    #: Begin another launch at the newest commit.
    RESTART = enum.auto()
    #: The rank could be late for this launch or early for the next.
    REJECT = enum.auto()


def decide_open(ranks: Sequence[int], rank: int, world_size: int, is_closed: bool, is_recent: bool) -> Decision:
    """Decides an open of `rank` when the consumer's latest commit differs from the launch's."""
    if not ranks:
        return Decision.JOIN if is_recent and not is_closed else Decision.RESTART
    counts = Counter(ranks)
    is_behind = counts[rank] < max(counts.values())
    if is_recent and not is_closed:
        return Decision.JOIN if is_behind else Decision.RESTART
    if rank not in counts:
        return Decision.REJECT
    is_even = len(counts) == world_size and len(set(counts.values())) == 1
    if is_even or not is_recent:
        return Decision.RESTART
    # Uneven counts come from a job that crashed while opening, or from one that is still opening.
    may_be_late = is_behind if min(counts.values()) > 1 else rank not in _get_last_attempt(ranks)
    return Decision.REJECT if may_be_late else Decision.RESTART


def may_be_one_job(earlier_ranks: Sequence[int], later_ranks: Sequence[int], world_size: int) -> bool:
    """Whether all of `later_ranks` and the end of `earlier_ranks` open every rank equally often."""
    counts = Counter(later_ranks)
    max_count = max(counts.values(), default=0)
    for open_count, rank in enumerate(reversed(earlier_ranks), len(later_ranks) + 1):
        counts[rank] += 1
        max_count = max(max_count, counts[rank])
        if open_count == max_count * world_size:
            return True
    return False


def _get_last_attempt(ranks: Sequence[int]) -> set[int]:
    """Returns the ranks of the last job, assuming that each repeated rank begins another job."""
    attempt: set[int] = set()
    for rank in ranks:
        if rank in attempt:
            attempt.clear()
        attempt.add(rank)
    return attempt
