import feedline as fl
from support.values import get_column, to_python


def test_map_computes_every_column_from_input_row(local):
    dataset = fl.from_arrays({"b": [1], "a": [2]}).map({"z": "a + b", "a": "b", "b": "a", "c": "'new'"})
    assert [*local.read(dataset)[0].items()] == [("b", 2), ("a", 1), ("c", "new"), ("z", 3)]
    assert local.describe(dataset).indexed


def test_map_runs_only_for_rows_of_rank(local):
    dataset = fl.range(100).filter("value != 3").map({"y": "1 // (value % 2)"})
    assert get_column(local.read_elements(dataset, start=4, rank=0, world_size=2, tail="uneven")) == [*range(5, 100, 2)]


def test_expression_in_yaml_equals_builder(server, client):
    spec = server.directory / "scaled.yaml"
    spec.write_text(
        "nodes:\n- range: {stop: 8}\n- filter: {expression: value % 2 == 1}\n"
        "- map: {columns: {y: (value - 3.5) / 2, t: '[7, 8, 9][:value]'}}\n- batch: {size: 2, pad: {t: {value: -1}}}\n"
    )
    dataset = fl.range(8).filter("value%2==1").map({"y": "(value - 3.5) / 2", "t": "[7, 8, 9][:value]"})
    assert (
        client.create("scaled", spec).fingerprint == client.create("built", dataset.batch(2, pad={"t": -1})).fingerprint
    )
    first = to_python(next(client.stream("scaled")))
    assert first == {"value": [1, 3], "y": [-1.25, -0.25], "t": [[7, -1, -1], [7, 8, 9]], "t_length": [1, 3]}
