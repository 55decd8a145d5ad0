"""The arguments and the valid results of a plugin function."""

import importlib.util
import sys
import uuid
from importlib.machinery import ModuleSpec

import ml_dtypes
import numpy as np
import pytest

import feedline as fl
from feedline_server.plugins.loading import load_functions
from support import functions
from support.values import get_column, to_python


@pytest.fixture
def register_function(local, monkeypatch):
    """Marks a function and registers it with `local` under the name "f"."""

    def register_function(function, **options):
        fl.function(version=1, name="f", **options)(function)
        # Each function gets a new module, since the loader caches a module's functions.
        module = importlib.util.module_from_spec(ModuleSpec(f"plugin_{uuid.uuid4().hex}", None))
        module.f, module.__file__ = function, __file__
        monkeypatch.setitem(sys.modules, module.__name__, module)
        (local.dataset_manager.environment.functions["f"],) = load_functions(module.__name__)

    return register_function


SPARSE = fl.Sparse(np.array([[0, 1], [2, 0]]), np.array([1.5, 2]), (3, 10**9))
VALID_VALUES = [
    ("bool", True, True),
    ("uint64", 2**64 - 1, 2**64 - 1),
    ("int8[2]", [-128, 127], [-128, 127]),
    ("float16[1,2]", np.array([[1, 2]]), [[1, 2]]),
    ("bfloat16", 1.5, 1.5),
    ("float32[1]", np.array([2.5], ml_dtypes.bfloat16), [2.5]),
    ("complex64", 1j, 1j),
    ("string", "é\0", "é\0"),
    ("bytes[3]", [b"a\0", None, b""], [b"a\0", None, b""]),
    ("string[?]", ["a", "bc"], ["a", "bc"]),
    ("int32[?,2]", [], []),
    ("int32[?,?]", [[1, 2, 3]], [[1, 2, 3]]),
    ("string[2,?]", [["a"], ["b"]], [["a"], ["b"]]),
    ("int16[unknown rank]", 4, 4),
    ("ragged int64[2,?]", [[1], [2, 3]], [[1], [2, 3]]),
    ("ragged int64[?,?]", fl.Ragged(np.arange(3), np.array([0, 1, 3])), [[0], [1, 2]]),
    ("sparse float32[3,1000000000]", SPARSE, to_python(SPARSE)),
    ("sparse float32[3,?]", SPARSE._replace(indices=[[0, 1], [2, 0]], values=[1.5, 2]), to_python(SPARSE)),
]


@pytest.mark.parametrize("per", ["row", "block"])
@pytest.mark.parametrize(("column_type", "value", "expected"), VALID_VALUES, ids=[case[0] for case in VALID_VALUES])
def test_every_type_round_trips_through_functions(local, register_function, per, column_type, value, expected):
    register_function(
        lambda row: {"x": value if per == "row" else [value] * len(row["value"])}, outputs={"x": column_type}, per=per
    )
    ds = fl.range(7).apply("f").apply("draw_row", {"below": 2}).apply("draw_block", {"below": 2})
    assert str(local.describe(ds).schema["x"]).removesuffix("[]") == column_type
    assert get_column(local.read_elements(ds), "x") == [expected] * 7


@pytest.mark.parametrize(
    "values", [[1, 2**64 - 1], [np.int64(2**62 + 1), np.uint64(2**63 + 1)], [True, 2**63 - 1]], ids=str
)
def test_cells_of_different_types_are_not_promoted_to_floats(local, register_function, values):
    register_function(lambda row: {"x": values[row["value"] % 2]}, outputs={"x": "uint64"})
    assert get_column(local.read_elements(fl.range(40).apply("f")), "x") == [*map(int, values)] * 20


INVALID_VALUES = [
    ("int64", 1.0, "contains float64 values"),
    ("int64", None, "contains object values such as None"),
    ("uint8", 256, "256, which does not fit uint8"),
    ("uint64", -1, "-1, which does not fit uint64"),
    ("float16", 1e9, "does not fit float16"),
    ("float32", 1j, "contains complex128"),
    ("bool", 1, "contains int64"),
    ("int64", "3", "such as '3'"),
    ("string", b"a", "contains bytes"),
    ("string", "\ud800", "not valid Unicode"),
    ("int64[2]", [1, 2, 3], r"shape \[3\], not \[2\]"),
    ("int64[?,?]", [[1], [2, 3]], "cannot be converted"),
    ("int64[1]", np.ma.masked_array([1], [True]), "masked"),
    ("ragged int64[2,?]", [[1]], r"shape \[1\], not \[2\]"),
    ("sparse float32[3,1]", SPARSE._replace(dense_shape=(3, 1)), "outside its dense_shape"),
    ("sparse float32[3]", [0, 0, 1], "not an fl.Sparse"),
]


@pytest.mark.parametrize("per", ["row", "block"])
@pytest.mark.parametrize(
    ("column_type", "value", "expected_error"), INVALID_VALUES, ids=[case[2] for case in INVALID_VALUES]
)
def test_value_that_does_not_fit_its_type_is_refused(local, register_function, per, column_type, value, expected_error):
    register_function(
        lambda row: {"x": value if per == "row" else [value] * len(row["value"])}, outputs={"x": column_type}, per=per
    )
    with pytest.raises(fl.InvalidArgumentError, match=rf"node 1 \(apply\): row 3: .*column 'x'.*{expected_error}"):
        local.read(fl.range(9).apply("f"), start=3)


@pytest.mark.parametrize(
    ("per", "function", "expected_error"),
    [
        ("row", lambda row: None, "row 0: function 'f' returned None"),
        ("row", lambda row: {}, "returned no column 'x'"),
        ("row", lambda row: {"x": 1, "y": 2}, "new column 'y'; declare its type"),
        ("row", lambda row: {"x": 1, "value": 0.5}, "column 'value' that is not int64"),
        ("row", lambda row: {"x": 0.5 if row["value"] == 13 else 1}, "row 13: "),
        ("block", lambda block: {"x": block["value"][block["value"] != 13]}, "row 13: .*0 rows, not 1"),
        ("block", lambda block: {"x": block["value"][:2]}, "4 rows from row 1 on: .*2 rows, not 4"),
    ],
)
def test_wrong_result_names_its_row(local, register_function, per, function, expected_error):
    register_function(function, outputs={"x": "int64"}, per=per)
    with pytest.raises(fl.InvalidArgumentError, match=expected_error):
        local.read(fl.range(20).apply("f"))


@pytest.mark.parametrize("per", ["row", "block"])
def test_changing_input_in_place_changes_nothing_else(local, register_function, per):
    def double(columns):
        columns["x"] *= 2
        columns["y"] += 1
        return {"x": columns["x"]}

    register_function(double, per=per)
    ds = fl.from_arrays({"x": [[1], [2]], "y": [[0], [0]]}).apply("f").repeat(2)
    assert local.read(ds) == [{"x": [2], "y": [0]}, {"x": [4], "y": [0]}] * 2


def test_function_may_change_only_some_rows_and_reuse_its_array(local, register_function):
    scratch = np.zeros(1, np.int64)

    def change_odd_rows(row):
        scratch[0] = row["value"]
        return {"x": scratch, "value": -1} if row["value"] % 2 else {"x": scratch}

    register_function(change_odd_rows, outputs={"x": "int64[1]"})
    (batch,) = local.read(fl.range(4).apply("f").batch(4))
    assert batch == {"value": [0, -1, 2, -1], "x": [[0], [1], [2], [3]]}


class Tensor:
    """Like a framework's tensor, it is not an array but exposes its memory as one."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return np.array(self.array, dtype, copy=copy)


@pytest.mark.parametrize(
    ("column_type", "wrap"),
    [
        ("int64[1]", Tensor),
        ("int64[1,1]", lambda scratch: [scratch]),
        ("int64[1,1]", lambda scratch: (scratch,)),
        ("ragged int64[?,?]", lambda scratch: fl.Ragged(scratch, np.array([0, 1]))),
        ("sparse int64[9]", lambda scratch: fl.Sparse(scratch[None], scratch, (9,))),
    ],
)
def test_function_may_reuse_array_inside_its_result(local, register_function, column_type, wrap):
    def read_batches(name, array):
        def fill(row):
            (scratch := array())[0] = row["value"]
            return {"x": wrap(scratch)}

        register_function(fill, outputs={"x": column_type})
        return local.read(fl.range(8).apply("f").enumerate(name).select("x").batch(8))

    reused = np.zeros(1, np.int64)
    assert read_batches("reused", lambda: reused) == read_batches("fresh", lambda: np.zeros(1, np.int64))


def test_function_sees_only_its_inputs_and_can_compute_its_output_types(local, register_function):
    def outputs(schema, *, times):
        return {"tiled": fl.ColumnType(schema["x"].dtype, (times,)), "seen": "string"}

    register_function(
        lambda row, times: {"tiled": [row["x"]] * times, "seen": " ".join(row)}, inputs=["x"], outputs=outputs
    )
    ds = fl.from_arrays({"x": [5], "y": [6]}).apply("f", {"times": 2})
    assert local.read(ds) == [{"x": 5, "y": 6, "tiled": [5, 5], "seen": "x"}]
    with pytest.raises(fl.InvalidArgumentError, match="there is no column 'x'"):
        local.describe(fl.range(3).apply("f", {"times": 2}))


def test_arguments_keep_their_types(local):
    arguments = {"scale": 2.0, "n": np.int32(3), "more": {"b": [1, 0.5, None], "a": True}, "big": 1e30}
    (row,) = local.read(fl.range(1).apply("show", arguments))
    assert row["shown"] == repr((2.0, {"big": 1e30, "more": {"a": True, "b": [1, 0.5, None]}, "n": 3}))


@pytest.mark.parametrize(
    ("build", "expected_error"),
    [
        (lambda ds: ds.apply("show", {"id": 2**53 + 1}), "may have been rounded"),
        (lambda ds: ds.apply("show", {"x": object()}), "JSON values"),
        (lambda ds: ds.apply("draw_row"), "missing a required.* 'below'"),
        (lambda ds: ds.apply("noise", {"loud": 1}), "unexpected keyword argument 'loud'"),
        (lambda ds: ds.apply("noise", {"seed": 1}), "each row gets its own"),
        (lambda ds: ds.apply(functions.noise), "a spec carries no code"),
        (lambda ds: fl.function(version=1, outputs={"x": "float"}), "write one like"),
        (lambda ds: fl.function(version=1, outputs={"x": "ragged int8[?]"}), "second dimension"),
        (lambda ds: fl.function(version=1, per="batch"), "'row' or 'block'"),
        (lambda ds: fl.function(version=None), "as in version=1"),
    ],
)
def test_invalid_arguments_and_declarations_are_refused_before_reading(local, build, expected_error):
    with pytest.raises(fl.InvalidArgumentError, match=expected_error):
        local.describe(build(fl.range(3)))
