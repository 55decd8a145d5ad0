import feedline as fl


def test_only_last_batch_is_final(build_plan):
    plan = build_plan(fl.range(9).batch(2).batch(3))
    assert (plan.final_batch, plan.row_node, plan.batch_size) == (plan.output, plan.output.input, 3)
    plan = build_plan(fl.range(9).batch(2).take(3))
    assert (plan.final_batch, plan.row_node, plan.batch_size) == (None, plan.output, 0)


def test_subplan_has_columns_that_downstream_nodes_drop(write_parquet, build_plan):
    plan = build_plan(write_parquet("rows.parquet", range(9)).batch(2).select("c1"))
    assert [*plan.output.input.schema] == ["c1"]
    subplan = plan.get_subplan("1")
    assert ([*subplan.output.schema], subplan.batch_size, plan.batch_size) == (["c0", "c1", "c2", "c3"], 2, 0)


def test_disabled_optimizer_executes_nodes_of_spec(write_parquet, build_plan, unoptimized):
    dataset = write_parquet("rows.parquet", range(9)).shuffle().select("c1")
    plan, optimized_plan = build_plan(dataset, unoptimized), build_plan(dataset)
    assert plan.output is plan.nodes[-1]
    assert optimized_plan.output is not optimized_plan.nodes[-1]
    assert (plan.fingerprint, plan.output.cache_key) == (optimized_plan.fingerprint, optimized_plan.output.cache_key)
