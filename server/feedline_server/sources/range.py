"""The range source."""

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.schema import FLOAT_DTYPES, INTEGER_DTYPES, ColumnType, to_numpy_dtype
from feedline.v1 import sources_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import NumericColumn
from feedline_server.execution.cursor import count_strided_rows
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import SourceNode

#: A float represents every integer of up to this many bits exactly.
_EXACT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


class Range(SourceNode[sources_pb2.Range]):
    kind = "range"

    def plan(self, context: PlanContext) -> PlanProperties:
        start, stop, dtype = self.spec.start, self.spec.stop, self.spec.dtype or "int64"
        step = self.spec.step if self.spec.HasField("step") else 1
        if step == 0:
            raise InvalidArgumentError("step is 0; it must be positive or negative")
        if dtype not in INTEGER_DTYPES + FLOAT_DTYPES:
            raise InvalidArgumentError(
                f"dtype is {dtype!r}; it must be one of {', '.join(INTEGER_DTYPES + FLOAT_DTYPES)}"
            )
        row_count = count_strided_rows(stop, start, step) if step > 0 else count_strided_rows(-stop, -start, -step)
        bits = _EXACT_BITS.get(dtype)
        min_value, max_value = (-(2**bits), 2**bits) if bits else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for value in (start, start + (row_count - 1) * step) if row_count else ():
            if not min_value <= value <= max_value:
                raise InvalidArgumentError(
                    f"the value {value} does not fit {dtype}, which holds the integers from "
                    f"{min_value} to {max_value}; choose a wider dtype"
                )
        self._step, self._dtype = step, to_numpy_dtype(dtype)
        return self.properties.replace(cardinality=row_count, schema={"value": ColumnType(dtype)})

    def get_canonical_spec(self) -> sources_pb2.Range:
        dtype = self.schema["value"].dtype
        return sources_pb2.Range(start=self.spec.start, stop=self.spec.stop, step=self._step, dtype=dtype)

    def take(self, indices: Int64Array, epoch: int) -> Block:
        values = indices * self._step  # The product may overflow, which adding the start reverses.
        values += self.spec.start
        return Block(len(indices), {"value": NumericColumn(values.astype(self._dtype, copy=False))})
