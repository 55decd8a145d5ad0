"""An expression that is ready to be evaluated on blocks."""

import contextlib

import numpy as np

from feedline.schema import Schema
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import Column, NumericColumn, concat_columns
from feedline_server.common.settings import Settings
from feedline_server.expressions.parsing import TermBuilder, canonicalize, check_operator_precedence, parse_expression
from feedline_server.expressions.random_numbers import INDEX_COLUMN
from feedline_server.expressions.terms import (
    EvaluationContext,
    ExpressionError,
    ValueTooLargeError,
    make_expression_error,
)
from feedline_server.kernels.jit import Int64Array


class Expression:
    def __init__(self, source: str, schema: Schema, settings: Settings, is_new: bool = False) -> None:
        """Parses and type-checks `source`, and raises every error that does not depend on the data.

        With `is_new`, it also rejects expressions with misleading results, which stored datasets may still use.
        """
        self._source, self._settings = source.strip(), settings
        tree, builder = parse_expression(source, settings), TermBuilder(source, schema, settings, is_new)
        self._term = builder.build_term(tree)
        if is_new:
            check_operator_precedence(source, settings)
        self.result_type = self._term.column_type
        #: The columns that `evaluate` reads. A block need not have any others.
        self.required_columns = builder.required_columns
        self.is_random = builder.random_call_count > 0
        self.canonical_form = canonicalize(tree)

    def evaluate(self, block: Block, positions: Int64Array, random_key: int = 0) -> Column:
        """`block` has at least one row. `positions` identify its rows in errors, and seed their random numbers."""
        columns = {name: block.columns[name] for name in self.required_columns}
        block = Block(
            block.row_count, columns | {INDEX_COLUMN: NumericColumn(positions)} if self.is_random else columns
        )
        with np.errstate(all="ignore"):
            return self._evaluate_with_bisection(block, positions, random_key)

    def _evaluate_with_bisection(self, block: Block, positions: Int64Array, random_key: int) -> Column:
        """Bisects `block` until the evaluation fits in memory, or until the first failing row is isolated."""
        settings = self._settings
        if block.row_count == 1 or block.row_count * self._term.max_term_bytes <= 4 * settings.block_bytes:
            context = EvaluationContext(block, settings.max_element_bytes, random_key=random_key)
            with contextlib.suppress(ExpressionError):
                return self._term.evaluate(context)
            try:
                return self._term.evaluate(context._replace(short_circuit=True))
            except ExpressionError as error:
                if block.row_count == 1:
                    if isinstance(error, ValueTooLargeError):
                        settings.enforce_limit(
                            "max_element_bytes", error.size, f"for row {positions[0]}, a value takes"
                        )
                    raise make_expression_error(self._source, f"row {positions[0]}: {error}") from None
        half = block.row_count // 2
        halves = [
            self._evaluate_with_bisection(block.slice(*bounds), positions[slice(*bounds)], random_key)
            for bounds in ((0, half), (half, block.row_count))
        ]
        settings.enforce_limit("max_element_bytes", sum(column.nbytes for column in halves), "a block of results takes")
        return concat_columns(halves)
