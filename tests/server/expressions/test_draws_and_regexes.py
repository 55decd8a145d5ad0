"""random(), randint() and the regular expression functions."""

import re

import numpy as np
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.values import get_column

TEXTS = ["Size 12cm, 7cm", "", "line\nbreak 3cm", "é 40CM", "none", None]


def read_columns(local, ds, **options):
    return local.read_elements(ds.batch(10**6), **options)[0]


def test_draws_are_uniform_independent_and_differ_by_epoch_and_seed(local):
    ds = fl.range(20_000).map({"a": "random()", "pair": "[random(), random()]", "seeded": "random(seed=1)"})
    ds = ds.map({"b": "a", "a": "random()"})
    first, second = read_columns(local, ds), read_columns(local, ds, epoch=1)
    draws = np.array([first["a"], first["b"], *first["pair"].T, first["seeded"], second["a"]])
    assert abs(np.corrcoef(draws) - np.eye(6)).max() < 0.03
    np.testing.assert_allclose(np.quantile(draws, [0, 0.5, 1], axis=1).T, [[0, 0.5, 1]] * 6, atol=0.02)


def test_randint_excludes_its_upper_bound(local):
    columns = read_columns(local, fl.range(1, 2000).map({"a": "randint(-2, 3, size=4)", "b": "randint(value)"}))
    assert (columns["a"].shape, {*columns["a"].ravel()}) == ((1999, 4), {-2, -1, 0, 1, 2})
    assert ((columns["b"] >= 0) & (columns["b"] < columns["value"])).all()
    with pytest.raises(fl.InvalidArgumentError, match="row 0: the range of randint is empty"):
        local.read(fl.range(3).map({"a": "randint(value)"}))


def test_random_filters_are_independent_and_resume_with_any_block_size(local, tmp_path):
    ds = fl.range(4000).filter("random() < 0.5").filter("value % 2 == 0 or random() < 0").filter("random() < 0.5")
    values = get_column(local.read(ds))
    assert 430 < len(values) < 570
    assert values != get_column(local.read(ds, epoch=1))
    assert get_column(InProcessServer(tmp_path, block_bytes=64, optimize=False).read(ds, start=100)) == values[100:]
    with pytest.raises(fl.InvalidArgumentError, match="differs in each epoch"):
        local.describe(ds.cache())


@pytest.mark.parametrize("pattern", [r"(\d+)cm", r"(?i)\d+cm$", r"^line|none", r"e.b", "(?P<unit>c)(m)"])
def test_regular_expressions_match_pythons(local, pattern):
    calls = {name: f"regex_{name}(text, {pattern!r})" for name in ("match", "extract")}
    rows = local.read(
        fl.from_arrays({"text": np.array(TEXTS, object)}).map(
            calls | {"new": f"regex_replace(text, {pattern!r}, r'<\\0>')"}
        )
    )
    for text, row in zip(TEXTS, rows, strict=True):
        match = None if text is None else re.search(pattern, text)
        assert (row["match"], row["extract"]) == (bool(match), match and match[min(match.re.groups, 1)])
        assert row["new"] == (text and re.sub(pattern, r"<\g<0>>", text))


def test_pattern_that_backtracks_exponentially_finishes(local):
    assert local.read(fl.from_arrays({"text": ["a" * 100_000 + "b"]}).filter("regex_match(text, '^(a+)+$')")) == []


@pytest.mark.parametrize(
    "call", ["regex_match(text, '(?=a)')", "regex_extract(text, 'a)(b')", r"regex_replace(text, 'a', r'\2')"]
)
def test_invalid_pattern_fails_at_creation(local, call):
    with pytest.raises(fl.InvalidArgumentError, match="is invalid"):
        local.describe(fl.from_arrays({"text": ["a"]}).map({"result": call}))
