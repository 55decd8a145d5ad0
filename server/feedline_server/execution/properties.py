"""The static properties of a node's output."""

import dataclasses
import functools
from collections.abc import Sequence
from enum import Enum, Flag, auto
from typing import Any

from feedline._wire.info import UNKNOWN, Cardinality
from feedline.schema import Schema


class Access(Enum):
    """The orders in which a node's cursors accept row indices."""

    RANDOM = auto()
    #: Any order, but ascending indices are much cheaper, because rows are decoded in chunks.
    RANDOM_PREFERS_ORDER = auto()
    #: As SEQUENTIAL, until the caches upstream know their lengths. The node is then planned again, and is indexed.
    DEFERRED = auto()
    #: Strictly ascending indices only.
    SEQUENTIAL = auto()


class Volatility(Flag):
    """What may differ when a node is read again."""

    NONE = 0
    #: The set of rows, so only a cursor state identifies a position.
    ROWS = auto()
    #: Rows may be deleted, but are otherwise fixed. Ranks must verify that they read the same rows.
    DELETES = auto()
    #: Column values, so a node that selects rows by value has volatile ROWS.
    VALUES = auto()


@dataclasses.dataclass(frozen=True, slots=True)
class PlanProperties:
    schema: Schema = dataclasses.field(default_factory=dict)
    #: Never UNKNOWN for an indexed node.
    cardinality: Cardinality = UNKNOWN
    #: The estimated size of a row, for sizing the first blocks.
    row_bytes: int = 0
    access: Access = Access.RANDOM
    volatility: Volatility = Volatility.NONE
    #: Whether the rows depend on an external system, which cannot be pinned.
    reads_external_state: bool = False
    #: Whether the rows, or their order, depend on the epoch.
    epoch_dependent: bool = False
    #: Whether the epoch determines which source row is at an index.
    order_epoch_dependent: bool = False
    #: Whether rows are slow to compute, so blocks must be sized by time as well as by bytes.
    compute_intensive: bool = False
    #: The class names of the column `label`, if read_files produced it.
    classes: Sequence[str] = ()
    #: If a row has no single origin: the reason and the remedy, for an error message.
    origin_error: str | None = None
    #: Whether a migration has changed the rows after some index, so a cursor state may claim an end that has moved.
    is_migrated: bool = False

    @property
    def is_indexed(self) -> bool:
        return self.access is Access.RANDOM or self.access is Access.RANDOM_PREFERS_ORDER

    def replace(self, **changes: Any) -> PlanProperties:
        return dataclasses.replace(self, **changes)

    def as_sequential(self) -> PlanProperties:
        """Returns the properties of a scan that produces an unknown number of rows from these rows."""
        return self.replace(access=Access.SEQUENTIAL, cardinality=0 if self.cardinality == 0 else UNKNOWN)


def merge_properties(inputs: Sequence[PlanProperties]) -> PlanProperties:
    """Returns the properties that a node inherits from `inputs`. The schema and cardinality are the first input's."""
    if not inputs:
        return PlanProperties()
    return PlanProperties(
        schema=inputs[0].schema,
        cardinality=inputs[0].cardinality,
        row_bytes=max(properties.row_bytes for properties in inputs),
        access=max((properties.access for properties in inputs), key=lambda access: access.value),
        volatility=functools.reduce(Volatility.__or__, (properties.volatility for properties in inputs)),
        reads_external_state=any(properties.reads_external_state for properties in inputs),
        epoch_dependent=any(properties.epoch_dependent for properties in inputs),
        order_epoch_dependent=any(properties.order_epoch_dependent for properties in inputs),
        compute_intensive=any(properties.compute_intensive for properties in inputs),
        classes=next((properties.classes for properties in inputs if properties.classes), ()),
        origin_error=next((properties.origin_error for properties in inputs if properties.origin_error), None),
        is_migrated=any(properties.is_migrated for properties in inputs),
    )
