"""The Feed's state in a Trainer checkpoint, and the point of Trainer's epoch loop that it corresponds to."""

import contextlib
import json
import math
import os
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from feedline._wire.state import State
from feedline.errors import DataLossError, FailedPreconditionError

#: A plain state dict as JSON, so that `client.stream(state=)` and the CLI accept it too.
STATE_FILE_NAME = "feedline_state.json"


def find_last_checkpoint(output_directory: str | os.PathLike[str]) -> str | None:
    """Returns the path of Trainer's last complete checkpoint in `output_directory`, or None if there is none.

    transformers' `get_last_checkpoint` also returns the directory of a save that was interrupted.
    """
    paths = {path.name.removeprefix("checkpoint-"): path for path in Path(output_directory).glob("checkpoint-*")}
    for step in sorted(filter(str.isdecimal, paths), key=int, reverse=True):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
            json.loads((paths[step] / "trainer_state.json").read_bytes())  # Trainer writes this file last.
            return os.fspath(paths[step])
    return None


def write_state(checkpoint_directory: Path, state: State) -> None:
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    (checkpoint_directory / STATE_FILE_NAME).write_text(json.dumps(state) + "\n")


def read_state(checkpoint_directory: Path) -> State:
    path = checkpoint_directory / STATE_FILE_NAME
    try:
        state: State = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FailedPreconditionError(
            f"{path} does not exist, so the position of the data is unknown. To choose one, call "
            "feed.load_state_dict(state) or feed.set_epoch(epoch) before train(), and set ignore_data_skip=True"
        ) from None
    except ValueError as error:
        raise DataLossError(f"{path} is corrupt: {error}. Resume from an earlier checkpoint") from None
    return state


class StartPoint(NamedTuple):
    """Where a call of `train` begins.

    Trainer derives this from `global_step` alone, which is wrong once the rows of a step or of an epoch have changed.
    """

    global_step: int = 0
    #: The index of Trainer's epoch.
    epoch: int = 0
    #: The rows of that epoch before the Feed's position, in optimizer steps of the current size.
    epoch_steps: Fraction = Fraction()

    @classmethod
    def from_position(cls, global_step: int, trainer_epoch: float, row: int, rows_per_step: int) -> StartPoint:
        """`trainer_epoch` is `TrainerState.epoch`, which is in (e, e + 1] after a step of epoch e."""
        return cls(global_step, max(math.ceil(trainer_epoch) - (row > 0), 0), Fraction(row, rows_per_step))

    def count_skipped_steps(self, steps_per_epoch: int) -> int:
        """Returns the steps to omit from the first epoch. It rounds down, so that the others cover the rest."""
        return min(math.floor(self.epoch_steps), steps_per_epoch - 1)

    def count_epochs(self, max_steps: int, steps_per_epoch: int) -> int:
        """Returns the `num_train_epochs` that reaches `max_steps`."""
        step_count = math.ceil(self.epoch_steps) + max_steps - self.global_step
        return self.epoch + max(math.ceil(step_count / steps_per_epoch), 1)

    def count_steps(self, planned_step_count: int, steps_per_epoch: int) -> int:
        """Returns the `max_steps` that completes the epochs for which a new run needs `planned_step_count` steps."""
        completed_step_count = self.epoch * steps_per_epoch + self.count_skipped_steps(steps_per_epoch)
        return self.global_step + max(planned_step_count - completed_step_count, 0)
