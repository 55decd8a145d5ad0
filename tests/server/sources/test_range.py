"""range at the limits of int64 and of its dtype."""

from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from support.in_process import InProcessServer
from support.values import flatten_batches, get_column

INT64_LIMIT = 2**63


BOUNDARY_INTEGERS = st.one_of(
    *(
        st.integers(max(boundary - 9, -INT64_LIMIT), min(boundary + 9, INT64_LIMIT - 1))
        for boundary in (-INT64_LIMIT, 0, 2**62, INT64_LIMIT)
    )
)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    return InProcessServer(tmp_path_factory.mktemp("engine"))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(start=BOUNDARY_INTEGERS, stop=BOUNDARY_INTEGERS, step=BOUNDARY_INTEGERS.filter(bool))
def test_range_matches_python_range_near_int64_limits(shared_server, start, stop, step):
    expected = range(start, stop, step)
    count = (expected[-1] - start) // step + 1 if expected else 0
    assert shared_server.describe(fl.range(start, stop, step)).cardinality == count
    assert get_column(shared_server.read(fl.range(start, stop, step).take(5))) == list(expected[:5])
    if 3 < count < INT64_LIMIT:
        assert get_column(shared_server.read(fl.range(start, stop, step), start=count - 3)) == list(expected[-3:])


def test_range_does_not_overflow_at_int64_limits(local):
    assert get_column(local.read(fl.range(INT64_LIMIT - 3, INT64_LIMIT - 2, 5))) == [INT64_LIMIT - 3]
    assert get_column(local.read(fl.range(-INT64_LIMIT, INT64_LIMIT - 2, 2**62))) == [-INT64_LIMIT, -(2**62), 0, 2**62]
    assert flatten_batches(
        islice(local.stream(local.describe(fl.range(-INT64_LIMIT, INT64_LIMIT - 1).batch(2)).name), 1)
    ) == [
        -INT64_LIMIT,
        1 - INT64_LIMIT,
    ]


@pytest.mark.parametrize(("dtype", "bounds"), [("uint8", (0, 256)), ("int8", (127, -129, -1)), ("float16", (0, 2049))])
def test_range_covers_all_exact_integers_of_dtype(local, dtype, bounds):
    (batch,) = local.read_elements(fl.range(*bounds, dtype=dtype).batch(9999))
    assert (batch["value"].dtype, batch["value"].tolist()) == (dtype, list(range(*bounds)))
