"""Random expressions over every column layout: each is rejected, or gives its declared type in any block."""

import os
import random
import re

import ml_dtypes
import numpy as np
import pytest

import feedline as fl
from feedline.schema import BINARY_DTYPES, ColumnType, PhysicalLayout
from feedline.v1.operators_pb2 import Pad
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import (
    BinaryColumn,
    ListColumn,
    NumericColumn,
    TensorColumn,
    concat_columns,
    make_uniform_lists,
)
from feedline_server.columnar.layout import to_tensor_column
from feedline_server.columnar.pad import BatchPadder
from feedline_server.common.settings import Settings
from feedline_server.expressions.expression import Expression
from feedline_server.expressions.functions import FUNCTIONS

CONSTANTS = [
    repr(value) for value in (0, 1, 2, -1, 0.5, True, "a", "", b"1", [1, 2], [0], ["a", "b"], 2**64 - 1, np.nan)
]
TEMPLATES = [
    *(f"(@ {sign} @)" for sign in ("+", "-", "*", "/", "//", "%", "**", "<<", "&", "<", "==", "and", "or", "in")),
    *("(-@)", "(~@)", "(not @)", "(@ is None)", "(@ if i > 1 else @)", "where(@, @, @)", "[@, @]", 'f"{i}{s}"'),
    *("(@)[@]", "(@)[@:]", "(@)[:@]", "(@)[::-1]", "(@)[:, 0]", "(@)[..., :1]", "(@)[..., None]", "(@)[0]"),
    *("sum(@, axis=-1)", "max(@, axis=-1)", "stack(@, @, axis=-1)", "concatenate(@, @)", "concatenate(@, @, axis=-1)"),
    *("reshape(@, -1)", "reshape(@, 1, -1)", "reshape(@, ())", "hash(@, @)", "fill_null(@, @)", "split(@, 'a')"),
]
ROW_COUNT = 6
SETTINGS = Settings()


def compute_column(source, row_count=ROW_COUNT):
    """Returns the type and the values of an expression of the row index `i`."""
    expression, indices = Expression(source, {"i": ColumnType("int64")}, SETTINGS), np.arange(row_count)
    return expression.result_type, expression.evaluate(Block(row_count, {"i": NumericColumn(indices)}), indices)


def compute_batches(source, pads):
    """Like `compute_column`, but each row is a batch of two."""
    row_type, column = compute_column(source, 2 * ROW_COUNT)
    padder = BatchPadder(pads, {"x": row_type}, SETTINGS)
    schema = padder.get_batch_schema({"x": row_type}, 2)
    return schema["x"], padder.stack_rows(Block(len(column), {"x": column}), np.full(ROW_COUNT, 2), schema).columns["x"]


def make_table():
    """Returns a schema and a block with every layout and class of dtype."""
    arrays = {
        "u": np.arange(ROW_COUNT, dtype=np.uint64),
        "h": np.arange(2 * ROW_COUNT).reshape(ROW_COUNT, 2).astype(ml_dtypes.bfloat16),
        "c": np.ones((ROW_COUNT, 2), np.complex64),
        "none": np.zeros((ROW_COUNT, 0), np.int8),
    }
    table = {
        name: (ColumnType(array.dtype.name, array.shape[1:]), NumericColumn(array)) for name, array in arrays.items()
    }
    sources = {"i": "i", "t": "[1, 2, 3][:i % 3 + 1]", "e": "[[0.5, 1], [2, 3]][:i % 3]", "flag": "i % 2 == 0"}
    table |= {name: compute_column(source) for name, source in (sources | {"grid": "[['a', 'b']]"}).items()}
    table["s"] = ColumnType("string"), BinaryColumn.from_values([b"a", None, b"", b"12", "éa".encode(), b"b"])
    for name, source in {"ints": "[1, 2, 3][:i % 4]", "strings": "['a', '7'][:i % 3]"}.items():
        table[f"ragged_{name}"] = compute_batches(source, {})
        table[f"padded_{name}"] = compute_batches(source, {"x": Pad()})
    values, coordinates = (ListColumn(np.array([0, 0, 1, 1, 1, 1, 1]), NumericColumn(np.array([x]))) for x in (3, 2))
    sparse = TensorColumn(make_uniform_lists(np.full((ROW_COUNT, 1), 4)), values, coordinates)
    table["sparse"] = ColumnType("int64", (4,), "sparse"), sparse
    halves = [compute_column(source, ROW_COUNT // 2) for source in ("i + 1", "[i + 1]")]
    tensors = concat_columns([to_tensor_column(column, column_type) for column_type, column in halves])
    table["unknown_rank"] = ColumnType("int64", None), tensors
    schema = {name: column_type for name, (column_type, _) in table.items()}
    return schema, Block(ROW_COUNT, {name: column for name, (_, column) in table.items()})


def generate_source(generator, names, depth):
    if not depth or generator.random() < 0.25:
        return generator.choice(names if generator.random() < 0.75 else CONSTANTS)
    call = f"{generator.choice(sorted(FUNCTIONS))}({', '.join('@' * generator.choice([1, 1, 1, 2]))})"
    prefix, *suffixes = generator.choice([call, generator.choice(TEMPLATES), generator.choice(TEMPLATES)]).split("@")
    return prefix + "".join(generate_source(generator, names, depth - 1) + suffix for suffix in suffixes)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXPRESSION_SEEDS", "3"))))
def test_random_expression_is_independent_of_block_size(seed):
    generator, accepted_count = random.Random(seed), 0
    (schema, block), positions = make_table(), np.arange(ROW_COUNT)
    for _ in range(1500):
        source = generate_source(generator, [*schema], generator.choice([1, 1, 2, 3]))
        print(source)  # The last one printed is the one that failed.
        try:
            expression = Expression(source, schema, SETTINGS)
        except fl.InvalidArgumentError:
            continue
        try:
            rows = [expression.evaluate(block.slice(row, row + 1), positions[row:]) for row in range(ROW_COUNT)]
        except fl.InvalidArgumentError as error:
            with pytest.raises(fl.InvalidArgumentError, match=re.escape(str(error))):
                expression.evaluate(block, positions)
            continue
        column = expression.evaluate(block.select(expression.required_columns), positions)
        assert serialize_column(column) == serialize_column(concat_columns(rows))
        assert_has_type(column, expression.result_type, ROW_COUNT)
        accepted_count += 1
    assert accepted_count > 300


def serialize_column(column):
    return [(array.dtype, array.tobytes()) for array in column.get_buffers()]


def assert_has_type(column, column_type, row_count):
    assert len(column) == row_count
    if column_type.physical_layout is PhysicalLayout.FIXED:
        assert column.shape == (row_count, *column_type.shape)
        if column_type.dtype in BINARY_DTYPES:
            assert isinstance(column, BinaryColumn)
        else:
            assert column.values.dtype.name == column_type.dtype
    elif column_type.physical_layout is PhysicalLayout.LIST:
        assert column_type.shape[0] is None or (column.counts == column_type.shape[0]).all()
        assert_has_type(column.items, column_type.item_type, column.offsets[-1])
    else:
        for component, child_type in zip(column.components, column_type.child_types, strict=True):
            assert_has_type(component, child_type, row_count)
        for row in range(row_count if column_type.physical_layout is PhysicalLayout.VARIABLE_SHAPE else 0):
            dims, values = (component.items for component in column.slice(row, row + 1).components)
            assert dims.values.prod() == len(values)
            sizes = zip(column_type.shape or dims.values, dims.values, strict=True)
            assert all(declared in (None, actual) for declared, actual in sizes)
