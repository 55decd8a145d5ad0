"""The state after the first N batches, for a reader whose consumer fetches batches before it trains on them."""

from feedline._wire.state import State
from feedline.errors import InvalidArgumentError

#: The number of batches by which a consumer may be ahead of its training step.
MAX_UNTRAINED_BATCHES = 1024
#: One more for the newest state, and one for an append that is rolled back.
_CAPACITY = MAX_UNTRAINED_BATCHES + 2


class StateHistory:
    """A ring buffer of the states after the most recent batches. One thread may append while others read."""

    def __init__(self, start: State) -> None:
        #: The number of batches that have been appended. Assigning a lower value rolls the later ones back.
        self.batch_count = 0
        self._states = [start] * _CAPACITY

    def append_state(self, state: State) -> None:
        """Counts one batch, which ends at `state`."""
        self._states[(self.batch_count + 1) % _CAPACITY] = state
        self.batch_count += 1

    def replace_last_state(self, state: State) -> None:
        """Records that the position has moved without a batch, for example to the start of the next epoch."""
        self._states[self.batch_count % _CAPACITY] = state

    def get_state(self, trained_batch_count: int) -> State:
        """Returns the position that follows the first `trained_batch_count` batches."""
        state, batch_count = self._states[trained_batch_count % _CAPACITY], self.batch_count
        minimum = max(batch_count - MAX_UNTRAINED_BATCHES, 0)
        if not minimum <= trained_batch_count <= batch_count:
            raise InvalidArgumentError(
                f"trained_batch_count is {trained_batch_count}; it must be between {minimum} and {batch_count}, the "
                "number of batches that this rank has read since the reader was created or last loaded a state"
            )
        return dict(state)
