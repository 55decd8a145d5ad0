import pytest

import feedline as fl
from feedline_server.execution.properties import Access
from feedline_server.plan.lineage import walk_upstream
from support.in_process import InProcessServer


def get_source_access(node):
    return [source.properties.access for source in walk_upstream(node) if not source.inputs]


def test_whole_shuffle_enables_random_access_only_for_its_own_input(write_parquet, build_plan, check_equivalence):
    rows = write_parquet("rows.parquet", range(100))
    dataset = rows.map({"c1": "-c1"}).skip(5).shuffle().concatenate(rows)
    plan = build_plan(dataset)
    assert [get_source_access(node) for node in plan.output.inputs] == [[Access.RANDOM], [Access.RANDOM_PREFERS_ORDER]]
    assert plan.nodes[0].properties.access is Access.RANDOM_PREFERS_ORDER
    assert len(check_equivalence(dataset)) == 195


def test_windowed_shuffle_reads_source_in_order(write_parquet, build_plan):
    output = build_plan(write_parquet("rows.parquet", range(100)).shuffle(window=10)).output
    assert (output.is_indexed, get_source_access(output)) == (False, [Access.RANDOM_PREFERS_ORDER])


@pytest.mark.parametrize(
    "remove_rows", [lambda rows: rows.repeat(0), lambda rows: fl.mix([rows.take(0), rows], [1, 0])]
)
def test_unread_input_determines_access_of_windowed_shuffle(write_parquet, local, remove_rows):
    """Stored states depend on which shuffles are sequential."""
    rows = write_parquet("rows.parquet", range(100)).filter("c0 > 3")
    assert not local.describe(remove_rows(rows).shuffle(window=10)).indexed


def test_only_projected_columns_must_fit_disk_cache(write_parquet, tmp_path):
    server = InProcessServer(tmp_path, disk_cache_bytes=100_000)
    shuffled = write_parquet("rows.parquet", range(600), column_count=40).shuffle()
    assert len(server.read(shuffled.select("c0"))) == 600
    with pytest.raises(fl.InvalidArgumentError, match=r"\(shuffle\).*--disk-cache-bytes"):
        server.describe(shuffled)
