"""The operator that parses tf.train.Example records."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from feedline._builder.graph import Graph
from feedline._builder.tensors import to_tensor
from feedline.errors import InvalidArgumentError


class Feature(NamedTuple):
    """A feature of a tf.train.Example.

    Attributes:
        dtype: An integer dtype or bool for an int64 list, a float dtype for a float list, "bytes" or "string" for a
            bytes list.
        shape: `(None,)` is a variable length. For a feature list of a SequenceExample, the first dimension counts its
            steps, and `(None, None)` means steps of variable length.
        default: The value for records that lack the feature.
    """

    dtype: Any
    shape: Sequence[int | None] = ()
    default: Any = None


class RecordMethods(Graph):
    def parse_example(
        self,
        features: Mapping[str, Feature] | None = None,
        *,
        column: str | None = None,
        feature_lists: bool | None = None,
    ) -> Self:
        """Replaces a column of serialized Examples with a column for each feature.

        Args:
            features: A `Feature` by name. By default they are inferred from the first records.
            column: The column of serialized messages (default "record").
            feature_lists: Whether the feature lists of SequenceExamples are features too. By default they are if the
                first records have them.
        """
        if features is not None and not (isinstance(features, Mapping) and features):
            raise InvalidArgumentError(
                f"parse_example: features is {features!r:.60}; pass a dict of at least one fl.Feature, "
                "or omit it to infer them"
            )
        return self._add_node(
            "parse_example",
            features=[_build_feature_fields(name, feature) for name, feature in (features or {}).items()],
            column=column,
            feature_lists=feature_lists,
        )


def _build_feature_fields(name: str, feature: Feature) -> dict[str, Any]:
    if not isinstance(feature, Feature):
        raise InvalidArgumentError(f"parse_example: feature {name!r} is {feature!r:.60}; it must be a fl.Feature")
    shape = [feature.shape] if isinstance(feature.shape, int) else feature.shape
    fields = {
        "name": name,
        "dtype": get_dtype_name(feature.dtype),
        "shape": [-1 if size is None else size for size in shape],
    }
    if feature.default is None:
        return fields
    default = [feature.default] if np.ndim(feature.default) == 0 else feature.default
    return {**fields, "default": to_tensor(default, description=f"parse_example: the default of {name!r}")}


def get_dtype_name(dtype: Any) -> str:
    """Returns the name of a dtype that is given as a name, or as a Python or NumPy type."""
    if isinstance(dtype, str):
        return dtype
    try:
        name = np.dtype(dtype).name
    except TypeError:
        raise InvalidArgumentError(f"{dtype!r:.60} is not a dtype; pass a name such as 'int64'") from None
    return "string" if name == "str" else name


def build_schema_map(schema: Mapping[str, Any]) -> dict[str, str]:
    if not isinstance(schema, Mapping):
        raise InvalidArgumentError(f"schema is {schema!r:.60}; it must be a dict such as {{'id': 'int64'}}")
    return {name: get_dtype_name(dtype) for name, dtype in schema.items()}
