"""Operators that select and order elements."""

from collections.abc import Mapping, Sequence
from typing import Literal, Self

from feedline._builder.graph import Graph, flatten_column_names
from feedline.errors import InvalidArgumentError


class OrderingMethods(Graph):
    def concatenate(self, other: Graph) -> Self:
        """Appends the elements of `other`. Columns are matched by name and need equal dtypes."""
        return self._add_node("concatenate", other)

    def unique(self, *columns: str | Sequence[str]) -> Self:
        """Keeps the first element with each distinct value of `columns` (default: all), in input order."""
        return self._add_node("unique", columns=flatten_column_names(columns))

    def shuffle(self, *, seed: int | None = None, window: int | None = None, reshuffle: bool | None = None) -> Self:
        """Permutes the elements.

        Args:
            seed: Determines the permutation, together with the epoch (default 0).
            window: Permutes within consecutive windows of this many elements. By default the whole input is permuted,
                which must then be indexed and finite.
            reshuffle: Whether each epoch has a different order. By default it has, but a later `take` or `skip` that
                would see several epochs is an error.
        """
        return self._add_node("shuffle", seed=seed, window=window, reshuffle=reshuffle)

    def split(
        self,
        fractions: Mapping[str, float],
        *,
        seed: int = 0,
        key: str | Sequence[str] | None = None,
        by: Literal["origin", "position"] | None = None,
    ) -> dict[str, Self]:
        """Splits the rows into disjoint random parts, each in input order. Returns a Dataset by part name.

        Args:
            fractions: The fraction of the rows in each part, by part name. They must sum to 1.
            seed: Determines the assignment of rows to parts.
            key: The columns whose values determine a row's part.
            by: What determines the part without `key`. "origin" (the default): the relative name of the row's file and
                the row's index in it. "position": the row's index in the input, so any change to the input moves rows.
        """
        if not isinstance(fractions, Mapping):
            raise InvalidArgumentError("split takes a dict of fractions by name, such as {'train': 0.9, 'test': 0.1}")
        columns = None if key is None else flatten_column_names([key])
        if columns == []:
            raise InvalidArgumentError("key is empty; name at least one column, or omit it to split by origin")
        return {
            part: self._add_node("split", fractions=fractions, part=part, seed=seed, key=columns, by=by)
            for part in fractions
        }

    def repeat(self, count: int | None = None) -> Self:
        """Repeats the input `count` times, or indefinitely. Each pass uses a different epoch."""
        return self._add_node("repeat", count=count)

    def take(self, n: int) -> Self:
        """Keeps the first `n` elements."""
        return self._add_node("take", count=n)

    def skip(self, n: int) -> Self:
        """Drops the first `n` elements."""
        return self._add_node("skip", count=n)

    def shard(self, count: int, index: int) -> Self:
        """Keeps every `count`-th element, starting at `index`. To feed several trainers, use ranks instead."""
        return self._add_node("shard", count=count, index=index)

    def select(self, *columns: str | Sequence[str]) -> Self:
        """Keeps only `columns`, in the given order."""
        return self._add_node("select", columns=flatten_column_names(columns))
