import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline_server.planner.explain import format_plan
from support.media import encode_image
from support.values import get_column

IMAGE = encode_image(Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)))
IMAGES = fl.from_arrays({"image": [IMAGE] * 30, "label": np.arange(30) % 3})
FRACTIONS = {"train": 0.5, "test": 0.5}


@pytest.fixture
def wide_rows(write_parquet):
    return write_parquet("wide.parquet", range(100), column_count=40)


def is_late(plan):
    return "late materialization" in format_plan(plan)


@pytest.mark.parametrize(
    "build_pipeline",
    [
        lambda rows: rows.filter("c0 % 3 == 0"),
        lambda rows: rows.filter("c0 < 0"),
        lambda rows: rows.shuffle().repeat(2).filter("c0 % 3 == 0").batch(4),
        lambda rows: rows.enumerate().map({"odd": "c0 % 2 == 1"}).filter("odd and index > 5").shuffle(window=9),
        lambda rows: rows.filter("c0 % 3 == 0").filter("c1 % 2 == 0").repeat(2),
        lambda rows: rows.filter("c0 > 9").split(FRACTIONS)["test"],
        lambda rows: rows.repeat().filter("c0 == 7").take(5),
    ],
)
def test_wide_rows_are_materialized_after_filter(wide_rows, build_plan, check_equivalence, build_pipeline):
    dataset = build_pipeline(wide_rows)
    assert is_late(build_plan(dataset))
    check_equivalence(dataset, epoch=2, block_bytes=4000)


def test_ranks_share_filter_and_get_their_rows(wide_rows, local):
    name = local.describe(wide_rows.filter("c0 % 3 == 0")).name
    streams = [local.stream(name, rank=rank, world_size=2, tail="uneven") for rank in range(2)]
    assert [get_column(stream, "c39") for stream in streams] == [
        [*range(39_000, 39_100, 6)],
        [*range(39_003, 39_100, 6)],
    ]


def test_row_group_without_passing_rows_is_not_decoded(write_parquet, local, unoptimized):
    dataset = write_parquet("wide.parquet", range(60), column_count=40, corrupt_column=7).filter("c0 >= 30")
    assert get_column(local.read(dataset), "c7") == [*range(7030, 7060)]
    with pytest.raises(fl.DataLossError):
        unoptimized.read(dataset)


def test_random_crops_keep_their_seeds(build_plan, check_equivalence):
    dataset = IMAGES.decode_image("image", size=4, crop="random", flip=True).filter("label == 1")
    assert is_late(build_plan(dataset))
    assert len({str(row["image"]) for row in check_equivalence(dataset, epoch=1)}) > 1


def test_dropped_image_is_not_decoded(local, unoptimized):
    dataset = fl.from_arrays({"image": [b"corrupt", IMAGE], "label": [0, 1]}).decode_image("image").filter("label == 1")
    assert get_column(local.read(dataset), "label") == [1]
    with pytest.raises(fl.DataLossError):
        unoptimized.read(dataset)


def test_expression_still_fails_on_dropped_row(wide_rows, local, build_plan):
    dataset = wide_rows.map({"ratio": "1 // c0"}).filter("c0 > 0")
    assert is_late(build_plan(dataset))
    with pytest.raises(fl.InvalidArgumentError, match=r"\(map\).*row 0"):
        local.read(dataset)


def test_search_of_infinite_input_still_fails(wide_rows, local):
    with pytest.raises(fl.InvalidArgumentError, match="none of them passes"):
        local.read(wide_rows.repeat().filter("c0 < 0"))
    with pytest.raises(fl.InvalidArgumentError, match="every key has been seen"):
        local.read(wide_rows.repeat().filter("c0 < 5").unique("c1"))


@pytest.mark.parametrize(
    "build_pipeline",
    [
        pytest.param(lambda rows: rows.filter("c0 > 3").select("c1"), id="narrow rows"),
        pytest.param(lambda rows: rows.shuffle(window=5).filter("c0 > 3"), id="sequential input"),
        pytest.param(lambda rows: rows.rename({"c1": "value"}).apply("record_call").filter("c0 > 3"), id="plugin"),
        pytest.param(
            lambda rows: IMAGES.decode_image("image", size=4).filter("image[0, 0, 0] > 3"), id="decoded predicate"
        ),
    ],
)
def test_filter_is_unchanged_where_it_cannot_gain(wide_rows, build_plan, build_pipeline):
    assert not is_late(build_plan(build_pipeline(wide_rows)))


def test_filters_before_and_after_a_cache_are_equivalent(wide_rows, check_equivalence):
    dataset = wide_rows.filter("c0 % 2 == 0").cache().shuffle().filter("c0 % 3 == 0")
    assert sorted(get_column(check_equivalence(dataset), "c0")) == list(range(0, 100, 6))
