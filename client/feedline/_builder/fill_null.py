"""The `fill_null` argument."""

from collections.abc import Mapping

#: The replacement for a missing integer or bool: one value, or a value by column name.
type FillNull = int | Mapping[str, int] | None


def build_fill_null_map(fill_null: FillNull) -> dict[str, int]:
    values = fill_null if isinstance(fill_null, Mapping) else {} if fill_null is None else {"*": fill_null}
    return {name: int(value) if isinstance(value, bool) else value for name, value in values.items()}
