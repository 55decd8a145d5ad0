"""The position of a Feed: where its next pass starts, and how much of the current pass has been trained on."""

import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from feedline._passes import PassStep
from feedline._stream.state_history import StateHistory
from feedline._wire.state import State
from feedline.errors import FailedPreconditionError
from feedline.torch.huggingface import PreparedLoader
from feedline.torch.lightning import LightningPass, count_unsaved_batches
from feedline.torch.pass_iterator import PassIterator, PassProgress
from feedline.torch.shared_position import PassStart, SharedField, SharedPosition


class FeedPosition:
    def __init__(self, start: PassStart, build_epoch_start_state: Callable[[int], State]) -> None:
        self._build_epoch_start_state = build_epoch_start_state
        self.shared = SharedPosition(start)
        self.history = StateHistory(start.state)
        #: The pass in this process, from its first element until its outcome is recorded in `shared`.
        self.current_pass: PassProgress | None = None
        #: Set by an adapter: returns the number of batches that its framework has fetched but not trained on.
        self.count_untrained_batches: Callable[[], int] | None = None
        #: The frameworks that began the last pass without an adapter.
        self.prepared_loader: PreparedLoader | None = None
        self.lightning = LightningPass()
        self._skipped_row_count: int | None = None

    @property
    def epoch(self) -> int:
        if self.current_pass is None:
            return int(self.shared.get_start().state["epoch"])
        return int(self.current_pass.state["epoch"]) + self.current_pass.is_abandoned_at_end

    @property
    def is_explicit(self) -> bool:
        """Whether the program has called set_epoch or load_state_dict."""
        return bool(self.shared[SharedField.POSITION_IS_EXPLICIT])

    @property
    def pass_batch_count(self) -> int:
        """The number of batches that have been read in the current pass."""
        return 0 if self.current_pass is None else self.history.batch_count - self.current_pass.first_batch_index

    def get_state(self, trained_batch_count: int | None) -> State:
        """Returns the state after the trained batches. Raises if something reads ahead by an unknown number."""
        is_in_worker, current = get_worker_id() is not None, self.current_pass
        if self.prepared_loader is not None and not is_in_worker and trained_batch_count is None:
            self.prepared_loader.check_position(is_reading=current is not None)
        if current is None and not is_in_worker and self.shared.get_start().is_in_worker:
            raise _create_read_ahead_error(
                "DataLoader's workers read", "use torchdata's StatefulDataLoader and save its state, or"
            )
        if trained_batch_count is not None:
            return self.history.get_state(trained_batch_count)
        if untrained_count := self._count_untrained_batches():
            return self.history.get_state(self.history.batch_count - untrained_count)
        if current is None:
            return self.shared.get_start().state
        if self.lightning.prefetches_loader:
            raise FailedPreconditionError(
                "without a length, Lightning reads ahead of the training loop, so the state of a DataLoader would "
                "skip data. Give Lightning the Feed itself, or end the pipeline with repeat().take(steps)"
            )
        if current.thread not in (threading.current_thread(), threading.main_thread()):
            raise _create_read_ahead_error("Another thread reads", "pass trained_batch_count= to state_dict, or")
        return current.state

    def load(self, state: State) -> None:
        self.move_to(PassStart(state, is_loaded=True, is_in_worker=get_worker_id() is not None))
        self.history = StateHistory(state)
        self.shared[SharedField.POSITION_IS_EXPLICIT] = True
        self.prepared_loader = None

    def set_epoch(self, epoch: int, loader: PreparedLoader | None) -> None:
        """`loader` is the Accelerate loader that makes the call, if any."""
        if loader is not None and loader.is_iterating:
            if loader.is_dispatching and loader.is_restart_of(self.prepared_loader):
                raise _create_unknown_position_error("Accelerate's loader")  # Only rank 0 would see it in __iter__.
            # Its counter begins at 0 whatever the program has chosen, so it must not override that choice.
            if not self.is_explicit:
                self._move_to_epoch(epoch)
            if self.prepared_loader is None:
                self.record_abandoned_pass()
            self.prepared_loader = loader
        else:
            self._move_to_epoch(epoch)
            if self.prepared_loader is not None:
                self.current_pass = self.prepared_loader = None
            self.shared[SharedField.WORKER_PASS_IS_UNFINISHED] = False
            self.shared[SharedField.POSITION_IS_EXPLICIT] = True

    def record_abandoned_pass(self) -> None:
        """If the last pass was exited early, moves the shared position to the start of the next pass."""
        if (previous := self.current_pass) is None:
            return
        if self.prepared_loader is not None:
            raise _create_unknown_position_error("Accelerate's loader")
        if discarded_count := min(previous.prefetch_count, self.pass_batch_count):
            self.discard_batches(discarded_count)
        elif previous.is_finished:
            self.move_to(PassStart(self._build_epoch_start_state(previous.state["epoch"] + 1)))
        elif not self.lightning.is_evaluating:
            self.move_to(PassStart(previous.state))

    def discard_batches(self, batch_count: int) -> None:
        """Moves back by `batch_count` batches that were read but will not be trained on."""
        if batch_count:
            state = self.history.get_state(self.history.batch_count - batch_count)
            self.history.batch_count -= batch_count
            self.move_to(PassStart(state))

    def begin_pass(self, iterator: PassIterator) -> PassProgress:
        start, is_in_worker = self.shared.get_start().state, get_worker_id() is not None
        if self.shared[SharedField.WORKER_PASS_IS_UNFINISHED] and not self.lightning.is_evaluating:
            raise _create_unknown_position_error("DataLoader's workers")
        if self.lightning.is_resuming and not self.is_explicit:
            raise FailedPreconditionError(
                "Lightning is resuming from a checkpoint that has not restored this Feed, so rows would be repeated. "
                "Give Lightning the Feed itself or a StatefulDataLoader, whose positions it saves. To begin at the "
                "first row of an epoch on purpose, call feed.set_epoch(epoch) before fit()"
            )
        self.shared.set_start(PassStart(start, is_in_worker=is_in_worker))
        self.shared[SharedField.WORKER_PASS_IS_UNFINISHED] = is_in_worker
        self.history.replace_last_state(start)
        self._skipped_row_count = None
        self.current_pass = PassProgress(start, iterator, self.history.batch_count, self.lightning.prefetch_count)
        return self.current_pass

    def record_step(self, step: PassStep) -> None:
        if step.skipped_row_count != self._skipped_row_count:
            self.shared[SharedField.SKIPPED_ROW_COUNT] = self._skipped_row_count = step.skipped_row_count
        if step.is_last and get_worker_id() is not None:  # A loop that knows the length may not call next().
            self.shared.set_start(PassStart(self._build_epoch_start_state(step.state["epoch"] + 1), is_in_worker=True))
            self.shared[SharedField.WORKER_PASS_IS_UNFINISHED] = False

    def end_pass(self, current: PassProgress) -> None:
        if get_worker_id() is None:  # A worker has done so already, and the training loop may have set an epoch since.
            self.move_to(PassStart(self._build_epoch_start_state(current.state["epoch"] + 1)))
        self.current_pass = None

    def move_to(self, start: PassStart) -> None:
        self.shared.set_start(start)
        self.shared[SharedField.WORKER_PASS_IS_UNFINISHED] = False
        self.history.replace_last_state(start.state)
        self.current_pass = None

    def _move_to_epoch(self, epoch: int) -> None:
        if epoch < self.epoch and self.shared.get_start().is_loaded:
            raise FailedPreconditionError(
                f"epoch {epoch} is over: the loaded state is in epoch {self.epoch}. Start the loop at feed.epoch"
            )
        if epoch != self.epoch or (self.current_pass is not None and self.current_pass.is_abandoned_at_end):
            self.move_to(PassStart(self._build_epoch_start_state(epoch)))

    def _count_untrained_batches(self) -> int:
        if self.count_untrained_batches is not None:
            return self.count_untrained_batches()
        batch_count = 0 if self.current_pass is None else min(self.current_pass.prefetch_count, self.pass_batch_count)
        if self.lightning.trains_directly:
            return min(batch_count + count_unsaved_batches(), self.history.batch_count)
        return batch_count

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"current_pass": None, "prepared_loader": None, "count_untrained_batches": None}


def get_worker_id() -> int | None:
    """Returns the index of this DataLoader worker, or None in any other process."""
    worker = get_worker_info()
    return None if worker is None else int(worker.id)


def _create_read_ahead_error(subject: str, remedy: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{subject} ahead of the training loop, so a state saved now would skip data; "
        f"{remedy} loop over the Feed directly"
    )


def _create_unknown_position_error(reader: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"the last loop was left early, and {reader} had read ahead of it, so another pass would skip or repeat "
        "rows. To continue a pass, keep its iterator or loop over the Feed directly. To restart it, as after "
        "inspecting the first batch, call feed.set_epoch(feed.epoch)"
    )
