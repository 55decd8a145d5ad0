import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare

import feedline as fl
from support.values import get_column


def draw_column(local, ds, name, **options):
    return local.read_elements(ds.select(name).batch(10**6), **options)[0][name]


def test_rows_are_drawn_in_proportion_to_weights_and_differ_by_epoch(local):
    weights = np.array([0, 1, 5, 0, 0, 0.25, 3, 0])
    ds = fl.from_arrays({"weight": weights}).enumerate("index").sample(weights="weight", count=50_000)
    counts = np.bincount(draws := draw_column(local, ds, "index"), minlength=8)
    assert not counts[weights == 0].any()
    assert chisquare(counts[weights > 0], 50_000 * weights[weights > 0] / weights.sum()).pvalue > 0.001
    assert (draws != draw_column(local, ds, "index", epoch=1)).mean() > 0.5


def test_ten_thousand_classes_are_balanced_by_one_node(local):
    labels = np.repeat(np.arange(10_000), 1 + 5000 // np.arange(1, 10_001))
    ds = fl.from_arrays({"label": labels}).sample(balance_by="label", count=300_000)
    assert local.describe(ds).indexed
    assert chisquare(np.bincount(draw_column(local, ds, "label"), minlength=10_000)).pvalue > 0.001


def test_weights_apply_within_a_class_of_a_text_file(local, tmp_path):
    (tmp_path / "a.csv").write_text("id,label,weight\n0,cat,1\n1,cat,3\n2,dog,100\n3,eel,0\n")
    ids = draw_column(local, fl.read_csv("a.csv").sample(balance_by="label", weights="weight", count=40_000), "id")
    np.testing.assert_allclose(np.bincount(ids) / 40_000, [1 / 8, 3 / 8, 1 / 2], atol=0.01)


def test_filtered_input_is_sampled_and_windowed_after_cache(local):
    rows = fl.range(12).filter("value % 3 == 0")
    with pytest.raises(fl.InvalidArgumentError, match=r"add cache\(\) before sample"):
        local.describe(rows.sample(weights="value"))
    assert {*get_column(local.read(rows.cache().sample(weights="value", count=60)))} == {3, 6, 9}
    assert get_column(local.read(rows.cache().window(3))) == [[0, 3, 6], [3, 6, 9]]


@pytest.mark.parametrize(
    ("weights", "message"), [([1, -1], "row 1 has the weight -1"), ([np.nan], "nan"), ([0], "is 0")]
)
def test_invalid_weights_fail_at_creation(local, weights, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.describe(fl.from_arrays({"weight": weights}).sample(weights="weight"))


def test_windows_stay_within_sorted_series(local, tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"sensor": random.choice([*"abc"], 50), "time": pd.to_datetime(random.permutation(50), unit="D")}
    )
    table.assign(value=np.arange(50)).to_parquet(tmp_path / "a.parquet", row_group_size=7)
    ds = fl.read_parquet("a.parquet").window(4, stride=3, by="sensor", order_by="time")
    expected = [
        (sensor, window.tolist())
        for sensor, rows in table.groupby("sensor", sort=False)
        for window in np.lib.stride_tricks.sliding_window_view(rows.sort_values("time").index, 4)[::3]
    ]
    assert [(row["sensor"], row["value"]) for row in local.read(ds)] == expected
    assert sorted(get_column(local.read(ds.select("value").shuffle()))) == sorted(values for _, values in expected)
    assert [origin.row_index for origin in local.get_provenance(local.describe(ds).name, 2)] == expected[2][1]


def test_window_of_shuffled_rows_is_refused(local):
    with pytest.raises(fl.InvalidArgumentError, match="shuffle after window"):
        local.describe(fl.range(9).shuffle(reshuffle=False).window(2))


def test_progress_counts_rows_of_each_source(local):
    rows = fl.range(1, 4).concatenate(fl.range(4, 9))
    for ds, expected_count in ((rows.window(3), 6), (rows.sample(weights="value"), 4)):
        stream = local.stream(name := local.describe(ds).name, start=4)
        assert (
            sum(source.row_count for source in local.get_progress(name, stream.state_dict()).values()) == expected_count
        )
