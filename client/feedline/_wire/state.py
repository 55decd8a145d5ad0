"""Converts positions to and from state dicts, the form in which checkpoints and the server's store contain them."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any
from zlib import crc32

from feedline.errors import DataLossError, FailedPreconditionError
from feedline.v1.state_pb2 import Fingerprint, Position

STATE_FORMAT = 1
#: The format of a state that has a history of migrations in `samples`, which an earlier server would ignore.
MIGRATED_STATE_FORMAT = 2

type State = dict[str, Any]


class StateWriter:
    """Builds the states of positions that differ only in their row, fast enough to be called at every step."""

    def __init__(self, position: Position) -> None:
        self._fields = {
            "format": position.format,
            "spec": position.fingerprint.spec,
            "data": position.fingerprint.data,
            "epoch": position.epoch,
            "cursor": b64encode(position.cursor).decode(),
            "samples": b64encode(position.samples).decode(),
        }
        self._checksum = crc32("".join(f"{value} " for value in self._fields.values()).encode())
        self._fields.update(row=0, checksum=0)

    def build_state(self, row: int) -> State:
        state = self._fields.copy()
        state["row"] = row
        state["checksum"] = crc32(b"%d" % row, self._checksum)
        return state


def position_to_state(position: Position) -> State:
    return StateWriter(position).build_state(position.row)


def state_to_position(state: Mapping[str, Any]) -> Position:
    """Parses a state dict. Raises DataLossError if it is corrupt, or FailedPreconditionError if it is too new."""
    remedy = "Resume from an earlier checkpoint or commit, or pick an element with start="
    try:
        check_state_format(state["format"])
        position = Position(
            format=state["format"],
            fingerprint=Fingerprint(spec=state["spec"], data=state["data"]),
            epoch=state["epoch"],
            row=state["row"],
            cursor=b64decode(state["cursor"], validate=True),
            samples=b64decode(state["samples"], validate=True),
        )
        is_intact = position_to_state(position)["checksum"] == state["checksum"]
    except KeyError as error:
        raise DataLossError(f"the state is corrupt or not Feedline's: it lacks {error}. {remedy}") from None
    except (TypeError, ValueError) as error:
        raise DataLossError(f"the state is corrupt or not Feedline's: {error}. {remedy}") from None
    if not is_intact:
        raise DataLossError(f"the state is corrupt: its checksum does not match. {remedy}")
    return position


def check_state_format(version: int) -> None:
    if version > MIGRATED_STATE_FORMAT:
        raise FailedPreconditionError(
            f"the state has format {version}, but this Feedline reads formats up to {MIGRATED_STATE_FORMAT}; "
            "upgrade the client and the server to the release that wrote it"
        )
