"""Expressions against NumPy and Python, applied to one element at a time."""

import math
import warnings

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from reference.transforms import compute_stable_hash
from support.in_process import InProcessServer
from support.stored_plans import read_format_1
from support.values import get_column, to_python

ROW_COUNT = 23
_generator = np.random.default_rng(0)
_counts = _generator.integers(0, 6, ROW_COUNT)
_WORDS = ["", "en", "Straße", " a b  c ", "日本語のテキスト", "a\0"]
COLUMNS = {
    "i": _generator.integers(-9, 10, ROW_COUNT),
    "u": _generator.integers(0, 100, ROW_COUNT).astype(np.uint8),
    "x": _generator.normal(size=ROW_COUNT).astype(np.float32),
    "flag": _generator.random(ROW_COUNT) < 0.5,
    "v": _generator.normal(size=(ROW_COUNT, 3)).astype(np.float32),
    "m": _generator.integers(0, 9, (ROW_COUNT, 2, 3)).astype(np.int32),
    "t": [_generator.integers(0, 5, count).astype(np.int32) for count in _counts],
    "w": [_generator.random(count) for count in _counts],
    "boxes": [_generator.random((count, 2)) for count in _counts],
    "s": [_WORDS[index] for index in _generator.integers(0, len(_WORDS), ROW_COUNT)],
}
ARROW_TYPES = {
    "v": pa.list_(pa.float32(), 3),
    "m": pa.list_(pa.list_(pa.int32(), 3), 2),
    "t": pa.list_(pa.int32()),
    "w": pa.list_(pa.float64()),
    "boxes": pa.list_(pa.list_(pa.float64(), 2)),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("expressions")
    arrays = {
        name: pa.array([value.tolist() for value in values], ARROW_TYPES[name])
        if name in ARROW_TYPES
        else pa.array(values)
        for name, values in COLUMNS.items()
    }
    pq.write_table(pa.table(arrays), directory / "table.parquet")
    return directory


@pytest.fixture(scope="module")
def local(directory):
    return InProcessServer(directory)


TABLE = fl.read_parquet("table.parquet")


def evaluate(local, expression, dataset=TABLE):
    return [element["y"] for element in local.read_elements(dataset.map({"y": expression}).select("y"))]


def evaluate_with_numpy(expression, row):
    names = {**vars(np), "np": np, "len": len, "str": str, "bool": np.bool_}
    with warnings.catch_warnings(action="ignore"):
        return eval(expression, names, row)


def assert_matches_numpy(actual, expected):
    for actual_value, expected_value in zip(actual, expected, strict=True):
        if isinstance(expected_value, np.ndarray | np.generic):
            np.testing.assert_allclose(actual_value, expected_value, rtol=1e-5, atol=1e-6, strict=True)
        else:
            assert to_python(actual_value) == expected_value


def split_expressions(text):
    return [source.strip() for line in text.strip().splitlines() for source in line.split(";")]


ELEMENT_EXPRESSIONS = """
    (x - 3.5) / 2 ; i / 2 ; i // 4 ; i % 4 ; i % -4 ; -i ; +i ; abs(i) ; i ** 2 ; x ** 2 ; abs(x) ** 0.3 ; 2 ** abs(i)
    u + 1 ; u * i ; u / 255 ; x * i ; x * flag ; x // 0.3 ; x % 0.3 ; i << 3 ; i >> 1 ; i & 6 | 1 ^ u ; ~i ; ~flag
    x * (1 / 255) ; i > 2 ; -3 <= i < 4 ; u > -1 ; u < 300 ; x == x ; flag and i > 0 or x < 0 ; not flag ; sign(x)
    i in [1, 2, -3] ; u not in (3, 1000) ; 3 in t ; i in m ; x if flag else -x ; where(flag, v, 0) ; where(v > 0, v, x)
    where(t > 1, t, -1) ; t[:1] if flag else t ; clip(x, -0.5, 0.5) ; clip(t, 1, None) ; clip(m, None, 4)
    minimum(t, i) ; maximum(v, 0) ; log1p(abs(x)) ; np.log1p(abs(i)) ; sqrt(v) ; exp(w) ; tanh(x) ; floor(v)
    round(x, 2) ; isnan(log(x)) ; isfinite(1 / (i * 0.0)) ; float32(i) ; int32(x * 9) ; t.astype('float16') ; bool(i)
    v * x ; m + v ; m * m[0] ; t * w ; t + i ; boxes * x ; boxes - v[:2] ; boxes[:, 1] - boxes[:, 0] ; boxes[:, ::-1]
    v[0] ; v[-1] ; v[1:] ; m[1, ::2] ; m[..., 0] ; m[:, None] ; x[None] ; t[:2] ; t[1:] ; t[:-1] ; t[-2:] ; t[::-1]
    t[3:0:-2] ; t[::2] ; t[9:] ; t[-99:99] ; t[:i] ; t[i:i + 2] ; t[i::-1] ; v[:i] ; v[i % 3] ; m[i % 2] ; t[t > 1]
    boxes[w > 0.5] ; v[v > 0] ; t[:, None] ; len(t) ; len(m) ; sum(t) ; sum(m) ; sum(v) ; sum(w) ; sum(t > 1)
    sum(m, axis=-1) ; sum(boxes, axis=1) ; sum(w, axis=-1) ; mean(w) ; mean(m, axis=-1) ; max(m) ; min(v) ; v.max()
    any(t == 0) ; all(t > 0) ; all(m > 1, axis=-1) ; stack([x, -x]) ; stack([v, v * 2], axis=1)
    stack([t, t * 2], axis=-1) ; concatenate([t, t[::-1]]) ; concatenate([v, w]) ; concatenate([m, m], axis=1)
    concatenate([boxes, boxes[:1]]) ; reshape(m, (3, 2)) ; m.reshape(-1) ; boxes.reshape(-1) ; reshape(x, (1, 1))
    s == 'en' ; s != 'en' ; s < 'b' ; len(s) ; s[:2] ; s[-3:] ; s + '/' + s ; f'{s}:{i}' ; str(i) ; s in ['en', '']
    'a' in s ; s.startswith('St') ; s.endswith('ト') ; s.lower() ; s.strip() ; s if flag else 'no' ; 7 ; 'text'
    len(t) > 2 and s == 'en' ; t[0] if len(t) > 0 else int32(-1) ; i != 0 and 12 // i > 2 ; i == 0 or 12 % i == 0
"""


@pytest.mark.parametrize("expression", split_expressions(ELEMENT_EXPRESSIONS))
def test_expression_matches_numpy_at_any_block_size(expression, local, directory):
    actual = evaluate(local, expression)
    assert_matches_numpy(
        actual,
        [evaluate_with_numpy(expression, {name: COLUMNS[name][row] for name in COLUMNS}) for row in range(ROW_COUNT)],
    )
    row_by_row = evaluate(InProcessServer(directory, block_bytes=1), expression)
    assert [np.asarray(value).tobytes() for value in row_by_row] == [np.asarray(value).tobytes() for value in actual]


BATCH_EXPRESSIONS = """
    t * 2 ; t + t ; t[:, :-1] ; t[0] ; t[::-1, 1:] ; sum(t) ; sum(t, axis=-1) ; len(t) ; t.reshape(-1) ; t != 0
    boxes * [2, 3] ; boxes[..., 0] ; sum(boxes, axis=-1) ; stack([t, t], axis=-1) ; reshape(boxes, (2, -1))
"""


@pytest.mark.parametrize("expression", split_expressions(BATCH_EXPRESSIONS))
@pytest.mark.parametrize("drop", [False, True])
def test_expression_on_padded_batches_matches_numpy(expression, drop, local):
    dataset = TABLE.select("t", "boxes").batch(4, pad=0, drop_remainder=drop)
    expected = [evaluate_with_numpy(expression, batch) for batch in local.read_elements(dataset)]
    assert_matches_numpy(evaluate(local, expression, dataset), expected)


@pytest.mark.parametrize("drop", [False, True])
def test_expression_on_ragged_batches_applies_to_each_list(drop, local):
    dataset = TABLE.select("t").batch(4, drop_remainder=drop)
    batches = get_column(local.read_elements(dataset), "t")
    for expression, function in {
        "t * t + 1": lambda t: [n * n + 1 for n in t],
        "t[:, :2]": lambda t: t[:2],
        "sum(t, axis=-1)": sum,
    }.items():
        assert [to_python(y) for y in evaluate(local, expression, dataset)] == [
            [*map(function, batch)] for batch in batches
        ]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_float_results_are_bit_identical_in_any_block(dtype, local):
    values = np.concatenate([np.random.default_rng(1).normal(size=(300, 3)) * 4, [[0.0, -0.0, 0.5]] * 40]).astype(dtype)
    names = "exp(a)", "log1p(a)", "tanh(a)", "sin(a)", "a ** b", "maximum(a, b)", "sum(v)", "max(v[:2])", "mean(v)"
    dataset = fl.from_arrays({"v": values}).map({"a": "v[0]", "b": "v[1]"}).map({name: name for name in names})

    def get_bits(elements):
        return [[element[name].tobytes() for name in names] for element in elements]

    expected = get_bits(local.read_elements(dataset))
    assert get_bits(local.read_elements(dataset.filter("True"))) == expected
    assert get_bits(local.read_elements(dataset, rank=2, world_size=7, tail="uneven")) == expected[2::7]


@pytest.mark.parametrize(
    ("expression", "expected_type"),
    [
        ("v - [0.5, 0.4, 0.3]", "float32[3]"),
        ("[x, i]", "float64[2]"),
        ("stack(x, 1)", "float32[2]"),
        ("flag + flag", "int64"),
        ("log1p(u)", "float64"),
        ("bfloat16(x) * 2.5", "bfloat16"),
        ("bfloat16(x) * float16(x)", "float32"),
        ("concatenate([[101], t, 102])", "int32[?]"),
        ("[0.1, 0.9][int(flag)]", "float64"),
        ("['a', 'b', 'c', 'd', 'e'][t]", "string[?]"),
        ("t if flag else [0]", "int32[?]"),
        ("hash(t, s)", "int64[?]"),
        ("split(s, ' ')", "string[?]"),
        ("bytes(s) + s", "bytes"),
        ("max(i, 0, u)", "int64"),
        ("i\n  + 1  # one more", "int64"),
    ],
)
def test_result_type_is_inferred_at_creation(expression, expected_type, local):
    declared = local.describe(TABLE.map({"y": expression})).schema["y"]
    assert str(declared) == expected_type
    for value in evaluate(local, expression):
        assert np.ndim(value) == len(declared.shape)
        assert declared.dtype in ("string", "bytes") or value.dtype.name == declared.dtype


def evaluate_arrays(local, expression, **arrays):
    return [to_python(value) for value in evaluate(local, expression, fl.from_arrays(arrays))]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("s is None", [False, True, False]),
        ("s is not None", [True, False, True]),
        ("s == ''", [False, False, True]),
        ("s != ''", [True, True, False]),
        ("s >= ''", [True, False, True]),
        ("s + '!'", ["é,b!", None, "!"]),
        ("join('-', s, 7, s)", ["é,b-7-é,b", None, "-7-"]),
        ("len(s)", [3, 0, 0]),
        ("len(bytes(s))", [4, 0, 0]),
        ("bytes(s)[-2:]", [b",b", None, b""]),
        ("s.upper()", ["É,B", None, ""]),
        ("fill_null(s, '?')", ["é,b", "?", ""]),
        ("split(s, ',')", [["é", "b"], [], []]),
        ("'<' + split(s, ',')", [["<é", "<b"], [], []]),
        ("'b' in split(s, ',')", [True, False, False]),
        ("[s, 'z']", [["é,b", "z"], [None, "z"], ["", "z"]]),
        ("fill_null(x, 0)", [1.5, 0, -2]),
        ("x is None", [False, True, False]),
        ("int(n)", [2**62 + 1, -4, 0]),
        ("float32(n[:2])", [46, -4, 0]),
        ("-1 if x is None else int(x)", [1, -1, -2]),
    ],
)
def test_string_functions_handle_missing_values(expression, expected, local):
    arrays = {"s": ["é,b", None, ""], "x": [1.5, math.nan, -2], "n": [str(2**62 + 1), "-4", "0"]}
    assert evaluate_arrays(local, expression, **arrays) == expected


def test_large_integers_stay_exact(local):
    arrays = {"a": np.array([2**64 - 1, 2**63], np.uint64), "b": np.array([2**63 - 1, -(2**63)])}
    assert evaluate_arrays(local, "a - 1", **arrays) == [2**64 - 2, 2**63 - 1]
    assert evaluate_arrays(local, "a > b", **arrays) == [True, True]
    assert evaluate_arrays(local, "a in [1, 18446744073709551615]", **arrays) == [True, False]
    assert evaluate_arrays(local, "b == -9223372036854775808", **arrays) == [False, True]
    assert evaluate_arrays(local, "b % 1000", **arrays) == [(2**63 - 1) % 1000, -(2**63) % 1000]
    assert evaluate_arrays(local, "b - b", **arrays) == [0, 0]


def test_hash_matches_golden_values(local):
    assert evaluate_arrays(local, "[hash(s), hash(i), hash(s, i), hash(i, seed=1)]", s=["feedline!"], i=[-7]) == [
        [161260517958433532, 502092574444186209, 2185615154296611149, 4967197700251226054]
    ]
    texts = ["", "a", "a\0", "12345678", "123456789", None]
    hashes = evaluate_arrays(local, "hash(s)", s=texts)
    assert hashes == [compute_stable_hash(text) for text in texts] == evaluate_arrays(local, "hash(bytes(s))", s=texts)
    assert len(set(hashes)) == len(texts)
    assert evaluate_arrays(local, "hash(i) == hash(int8(i))", i=[-3, 3]) == [True, True]
    assert len(set(evaluate_arrays(local, "hash(a, b)", a=["ab", "a", "c"], b=["c", "bc", "ab"]))) == 3


def test_hash_is_uniform(local):
    dataset = fl.range(64_000).map({"y": "hash(f'user{value}') % 64", "z": "hash(value * 64) % 64"}).batch(64_000)
    (batch,) = local.read_elements(dataset)
    for name in "yz":
        assert ((np.bincount(batch[name]) - 1000) ** 2).sum() / 1000 < 120  # Chi-squared, 63 degrees of freedom.


def test_expression_reads_sparse_and_bfloat16_columns(local):
    dataset = fl.from_sparse([[0, 5], [0, 10**9 - 1]], [1, 2], [2, 10**9])
    assert [to_python(value) for value in evaluate(local, "sum(value) + len(value)", dataset)] == [10**9 + 3, 10**9]
    assert evaluate(local, "float16(value)", dataset)[0].values.dtype == np.float16
    with pytest.raises(fl.InvalidArgumentError, match="never made dense"):
        local.describe(dataset.map({"y": "value + 1"}))
    halves = np.array([[1.5, -2]], ml_dtypes.bfloat16)
    assert evaluate_arrays(
        local, "float32([max(h), sum(h * 2), exp(h[0] * 0), fill_null(h, 0)[0], h[0] ** 3])", h=halves
    ) == [[1.5, -1, 1, 1.5, 3.375]]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("uint8(value) * 2", "row 128: the result, about 256, does not fit uint8"),
        ("uint8(value)", "row 256: 256 does not fit uint8"),
        ("-uint32(value)", "row 1: the result, about -1, does not fit uint32"),
        ("value * 2 ** 55", "row 256: the result, about 9.22337e\\+18, does not fit int64"),
        ("2 ** value", "row 63: the result"),
        ("1 << value", "row 63: the result"),
        ("sum([value, value] * 2 ** 55)", "row 128: the result"),
        ("2 ** (5 - value)", "row 6: an integer is raised to the power -1"),
        ("1 // (value - 77)", "row 77: an integer is divided by zero"),
        ("1 % (value - 77)", "row 77: an integer is divided by zero"),
        ("int(1 / (value - 9))", "row 9: inf does not fit int64"),
        ("int(sqrt(9 - value))", "row 10: nan does not fit int64"),
        ("[1, 2, 3][value]", "row 3: index 3 is out of range for length 3"),
        ("max([1, 2, 3][value:])", "row 3: an empty list"),
        ("[1, 2, 3][value:] + [1, 2, 3][:value + 3]", r"row 1: the sizes \[2\] and \[3\] differ"),
        ("reshape([1, 2, 3][value:], 3)", "row 1: 2 values cannot take the shape"),
        ("int(str(value) if value < 5 else 'five')", "row 5: a value is not a valid int64"),
        ("string(b'\\xff' + bytes(value))", "row 0: a value is not a valid string"),
    ],
)
def test_evaluation_error_names_its_row(expression, message, local):
    with pytest.raises(fl.InvalidArgumentError, match=r"node 1 \(map\).*" + message):
        local.read_elements(fl.range(300).map({"y": expression}).batch(300))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("__import__('os').getpid()", "'getpid' is not allowed"),
        ("open('table.parquet')", "'open' is not allowed"),
        ("eval('1')", "'eval' is not allowed"),
        ("np.load('x')", "'load' is not allowed"),
        ("x.__class__", "attributes are not allowed"),
        ("(lambda: 1)()", "not allowed"),
        ("[a for a in t]", "not allowed"),
        ("(a := 1)", "not allowed"),
        ("{1: 2}", "not allowed"),
        ("max(*t)", "not allowed"),
        ("clip(x, **v)", "unexpected keyword"),
        ("f'{i:>999999999}'", "not allowed"),
        ("v @ v", "not allowed"),
        ("x is x", "not allowed"),
        ("import os", "not an expression"),
        ("x] + [x", "exactly one"),
        ("", "exactly one"),
        ("x\0", "not an expression"),
        ("None", "only numbers"),
        ("1j", "only numbers"),
        ("'\\ud800'", "not valid Unicode"),
        ("log1P(x)", "did you mean log1p"),
        ("flaot32(x)", "did you mean float32"),
        ("count(t)", "'count' is not allowed; the functions are abs, "),
        ("median(t)", "'median' is not allowed; the functions are abs, "),
        ("en", "no column 'en'"),
        ("sqrt(x, x)", "too many positional"),
        ("s * 10 ** 9", "real numbers, not string"),
        ("s + 1", "strings or bytes, not int64"),
        ("s == 1", "strings or bytes, not int64"),
        ("i and flag", "bools"),
        ("x & 1", "integers or bools"),
        ("hash(x)", "not float32"),
        ("str(x)", "no unique string representation"),
        ("u + 300", "300 does not fit uint8"),
        ("uint64(i) + i", "no integer type holds both"),
        ("i // 0", "divided by zero"),
        ("v + [1, 2]", r"shapes \[3\] and \[2\]"),
        ("t + v", r"shapes \[\?\] and \[3\]"),
        ("v[3]", "out of range"),
        ("v[0, 0]", "too many indices"),
        ("v[::0]", "step"),
        ("len(x)", "scalar"),
        ("reshape(m, 4)", "6 values cannot"),
        ("stack(t, t)", "axis=-1"),
        ("sum(m, axis=0)", "last axis"),
        ("astype(x, 'object')", "must be one of"),
        # These would take excessive time or memory.
        ("9 ** 9 ** 9 ** 9", "does not fit int64"),
        ("1 << 10 ** 12", "does not fit int64"),
        ("9" * 4000, "fits neither"),
        ("9" * 5000, "not an expression"),
        ("0x" + "f" * 9000, "fits neither"),
        ("reshape(t, 10 ** 6, 10 ** 6)", "--max-element-bytes"),
        ("reshape(t, 10 ** 18, 10 ** 18)", "possible size"),
        ("sum(" + " * ".join(f"reshape({[1] * 100}, -1{', 1' * rank})" for rank in range(6)) + ")", "--max-element"),
        ("x[" + "None, " * 99 + "]", "dimensions"),
        ("(" * 9000 + "x" + ")" * 9000, "not an expression"),
        ("-" * 9000 + "x", "nested"),
        ("x" + " + x" * 5000, "nested"),
        ("0 < (" * 40 + "i" + ") < 2" * 40, "steps"),
        ("x + " * 10**6 + "x", "--max-expression-bytes"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_expression_is_rejected_at_creation(expression, message, local):
    with pytest.raises((fl.InvalidArgumentError, fl.ResourceExhaustedError), match=message) as error_info:
        local.describe(TABLE.map({"y": expression}))
    assert "node 1 (map)" in str(error_info.value)
    assert len(str(error_info.value)) < 1000


def test_expression_of_maximum_depth_evaluates(local):
    assert evaluate_arrays(local, "x" + " + x" * 145, x=[1]) == [146]
    assert evaluate_arrays(local, "where(x > 0, " * 140 + "1 // x" + ", 0)" * 140, x=[1, 0]) == [1, 0]
    assert evaluate_arrays(local, " or ".join(f"x == {n}" for n in range(1000)), x=[999, 1000]) == [True, False]


def test_data_dependent_size_is_checked_before_allocation(directory):
    dataset = TABLE.map({"y": f"sum(t[:, None] * {[1] * 5000})"})
    with pytest.raises(fl.ResourceExhaustedError, match=r"for row \d+, a value takes.*--max-element-bytes"):
        InProcessServer(directory, max_element_bytes=50_000).read_elements(dataset)
    assert get_column(InProcessServer(directory, max_element_bytes=150_000).read_elements(dataset), "y") == [
        5000 * t.sum() for t in COLUMNS["t"]
    ]


def test_fingerprint_ignores_whitespace_and_quotes(local):
    def get_fingerprint(expression):
        return local.describe(TABLE.filter(expression)).fingerprint

    assert get_fingerprint("s=='en' and(i>1)") == get_fingerprint(' s == "en"\nand i > 1 ')
    assert len({get_fingerprint(source) for source in ("i > 1", "i > 1.0", "i > True", "i >= 1", "u > 1")}) == 5


@pytest.mark.parametrize(
    "source", ["value > 1 & value < 3", " value == (1) | value == 3", "not (value > 1 ^\n value < 3)"]
)
def test_comparisons_joined_by_a_bitwise_operator_need_brackets(local, source):
    with pytest.raises(fl.InvalidArgumentError, match="bind before comparisons"):
        local.describe(fl.range(5).filter(source))
    assert read_format_1(local, fl.range(5).map({"y": source}))[0]["y"] in (False, True)


@pytest.mark.parametrize("source", ["(value > 1) & (value < 3)", "1 < ( value & 7) < 3", "value & 7 == 2"])
def test_bracketed_bitwise_operators_are_accepted(local, source):
    assert local.read(fl.range(5).filter(source)) == [{"value": 2}]
