"""The rename operator."""

from collections import Counter
from collections.abc import Sequence, Set

from feedline.errors import InvalidArgumentError
from feedline.v1 import transforms_pb2
from feedline_server.columnar.block import Block
from feedline_server.common.validation import require_column
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.checks import require_column_names
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import RowWiseNode


class Rename(RowWiseNode[transforms_pb2.Rename]):
    kind = "rename"

    def plan(self, context: PlanContext) -> PlanProperties:
        require_column_names([*self.spec.columns.values()])
        for name in sorted(self.spec.columns):
            require_column(name, self.schema)
        self._new_names = dict(self.spec.columns)
        output_names = [self._new_names.get(name, name) for name in self.schema]
        ((name, count),) = Counter(output_names).most_common(1)
        if count > 1:
            raise InvalidArgumentError(
                f"{count} columns would be named {name!r}; rename the other too, or drop it with select"
            )
        self._old_names = dict(zip(output_names, self.schema, strict=True))
        return self.properties.replace(schema=dict(zip(output_names, self.schema.values(), strict=True)))

    @property
    def written_columns(self) -> Set[str]:
        return set(self._new_names.values())

    def get_input_columns(self, columns: Set[str]) -> Set[str]:
        return {self._old_names[name] for name in columns if name in self._old_names}

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        return [self.get_input_columns(columns)]

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        return block.rename(self._new_names)
