import pytest

import feedline as fl
from feedline_server.planner.explain import format_plan
from support.values import get_column

PARTITIONS = [(2022, "eu"), (2022, "us"), (2023, "eu"), (2023, "us"), (2024, "eu")]


@pytest.fixture
def write_partitions(write_parquet):
    def write_partitions(column_count=4, corrupt_year=None):
        for index, (year, region) in enumerate(PARTITIONS):
            ids = range(100 * index, 100 * index + (0 if index == 1 else 70))
            corrupt_column = 0 if year == corrupt_year else None
            write_parquet(f"table/year={year}/region={region}/part.parquet", ids, column_count, corrupt_column)

    return write_partitions


@pytest.mark.parametrize(
    ("predicate", "file_count"),
    [
        ("year == 2023", 2),
        ("year == 1999", 0),
        ("year == 2022 or region == 'us'", 3),
        ("c0 % 2 == 0 and (year > 2022 and region == 'eu')", 2),
        ("year != 2023 and 1 // (year - 2023) > 0", 3),
        ("year == 2023 or c0 % 2 == 0", None),
        ("year + c0 > 2200", None),
        ("year > 2000", None),
    ],
)
def test_conjuncts_of_partition_columns_prune_files(
    write_partitions, build_plan, check_equivalence, predicate, file_count
):
    write_partitions()
    dataset = fl.read_parquet("table").filter(predicate)
    assert ("(filter):" if file_count is None else f"on {file_count} of 5 files") in format_plan(build_plan(dataset))
    check_equivalence(dataset, block_bytes=1000)


@pytest.mark.parametrize(
    "options", [{}, {"interleave": 3}, {"shuffle_parts": True, "interleave": 2, "reshuffle": True}]
)
@pytest.mark.parametrize("column_count", [4, 40])
def test_pruning_keeps_row_indices_and_origins(write_partitions, build_plan, check_equivalence, options, column_count):
    write_partitions(column_count)
    rows = fl.read_parquet("table", **options).enumerate().rename({"year": "c1", "c1": "year"})
    dataset = rows.filter("c1 == 2023 and year % 2 == 0").split({"train": 0.5, "test": 0.5})["test"]
    assert "on 2 of 5 files" in format_plan(build_plan(dataset))
    assert check_equivalence(dataset, epoch=1, block_bytes=1000)


@pytest.mark.parametrize("options", [{}, {"shuffle_parts": True, "interleave": 3}])
def test_pruned_file_is_not_decoded(write_partitions, local, unoptimized, options):
    write_partitions(corrupt_year=2023)
    dataset = fl.read_parquet("table", **options).filter("c0 >= 0 and year != 2023")
    assert sorted(get_column(local.read(dataset), "c0")) == [*range(70), *range(400, 470)]
    with pytest.raises(fl.DataLossError):
        unoptimized.read(dataset)


@pytest.mark.parametrize(
    "build_input",
    [
        pytest.param(lambda: fl.read_parquet("table").map({"year": "year + 1"}), id="overwritten column"),
        pytest.param(lambda: fl.read_parquet("table").skip(80), id="shifted indices"),
        pytest.param(lambda: fl.read_parquet("table", on_error="skip"), id="sequential source"),
    ],
)
def test_filter_is_unchanged_unless_it_reads_indexed_source(
    write_partitions, build_plan, check_equivalence, build_input
):
    write_partitions()
    dataset = build_input().filter("year == 2023")
    assert "(filter):" in format_plan(build_plan(dataset))
    assert check_equivalence(dataset)
