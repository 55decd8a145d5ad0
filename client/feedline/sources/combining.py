"""Datasets that combine several inputs."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Literal

from feedline.dataset import Dataset
from feedline.errors import InvalidArgumentError

type Weights = Sequence[float] | Mapping[str, float]


def zip(*datasets: Dataset) -> Dataset:
    """Combines the columns of `datasets`, up to the length of the shortest. Column names must be distinct."""
    return Dataset("zip", *datasets)


def mix(
    datasets: Sequence[Dataset] | Mapping[str, Dataset],
    weights: Weights,
    *,
    schedule: Mapping[int, Weights] | None = None,
    seed: int = 0,
    on_exhausted: Literal["stop", "continue"] = "stop",
) -> Dataset:
    """Interleaves datasets in given proportions. Each keeps its order.

    Args:
        datasets: Two or more datasets with the same columns, as a list or by name. `migrate_state` matches inputs by
            their names, and `get_progress` reports them.
        weights: A weight for each dataset, in the same form as `datasets`. Only their ratios matter.
        schedule: Later weights, by the index of the mix's element at which they take effect.
        seed: Determines the order in which the datasets are selected.
        on_exhausted: "stop" ends the mix when one dataset is exhausted, and "continue" when all are.
    """
    names = [*datasets] if isinstance(datasets, Mapping) else None
    schedule = {} if schedule is None else schedule
    if not isinstance(schedule, Mapping) or not all(isinstance(start, Integral) for start in schedule):
        raise InvalidArgumentError(f"mix: schedule is {schedule!r:.80}; it must be a dict from int indices to weights")
    changes = [
        {"start": start, "weights": _list_weights(schedule[start], names, f"schedule[{start}]")}
        for start in sorted(schedule)
    ]
    return Dataset(
        "mix",
        *(datasets.values() if isinstance(datasets, Mapping) else datasets),
        names=names,
        weights=_list_weights(weights, names, "weights"),
        schedule=changes or None,
        seed=seed,
        on_exhausted=on_exhausted,
    )


def _list_weights(weights: Weights, names: Sequence[str] | None, parameter: str) -> Sequence[float]:
    """Returns `weights` in the order of the inputs."""
    if not isinstance(weights, Mapping):
        if names is None:
            return weights
        raise InvalidArgumentError(f"mix: datasets has names, so {parameter} must be a dict with the keys {names}")
    if names is None:
        raise InvalidArgumentError(f"mix: {parameter} is a dict, so datasets must be a dict with the same keys")
    if weights.keys() != set(names):
        raise InvalidArgumentError(
            f"mix: {parameter} has the keys {[*weights]}, but the datasets are {names}; give each dataset a weight, "
            "and 0 to one that should not be read"
        )
    return [weights[name] for name in names]
