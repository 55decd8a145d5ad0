from feedline_server.planner.explain import format_plan


def test_format_plan_shows_optimized_tree(write_parquet, build_plan):
    rows = write_parquet("rows.parquet", range(9), column_count=10)
    plan = build_plan(rows.filter("c0 > 3").shuffle(window=4).select("c2").batch(2))
    assert format_plan(plan).splitlines() == [
        "node 4 (batch): final batch of 2, sequential, 1 column ['c2']",
        "  node 3 (select): sequential, 1 column ['c2']",
        "    node 2 (shuffle): sequential, 1 column ['c2']",
        "      projection: sequential, 1 column ['c2']",
        "        node 1 (filter): sequential, 2 columns ['c0', 'c2']",
        "          node 0 (read_parquet): indexed (prefers order), 2 of 10 columns ['c0', 'c2']",
    ]


def test_format_plan_abbreviates_wide_schema(write_parquet, build_plan):
    assert format_plan(build_plan(write_parquet("rows.parquet", range(9), column_count=10))).endswith("'c7', ...]")
