"""Loading YAML and JSON spec files."""

import pytest

import feedline as fl
from feedline._spec.files import load_spec_file
from feedline._spec.yaml_loader import dump_yaml, load_yaml

SPEC = "nodes:\n- range: {stop: 100}\n- shuffle:\n- batch: {size: 4}\n"
JSON_SPEC = (
    '{\n\t"nodes": [{"range": {"stop": 1e2}}, {"shuffle": {}}, {"batch": {"size": "4", "dropRemainder": false}}]}'
)
SPEC_FILES = {
    "plain.yaml": SPEC.encode(),
    "windows.YML": SPEC.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.yaml": SPEC.encode("utf-16"),
    "commented.yaml": b"---\n# numbers\n\n" + SPEC.replace("100", "1_00").rstrip().encode(),
    "tabs.json": JSON_SPEC.encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SPEC_FILES)
def test_spec_file_loads_in_common_encodings_and_styles(local, tmp_path, name):
    (tmp_path / name).write_bytes(SPEC_FILES[name])
    assert local.describe(tmp_path / name).fingerprint == local.describe(fl.range(100).shuffle().batch(4)).fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "one key 'nodes'"),
        ("- range: {stop: 3}", "one key 'nodes'"),
        ("nodes:\n- range: {stop: 3}\n- shufle: {}", 'node 1.*"shufle"'),
        ("nodes:\n- range: {stop: 3, stop: 4}", "'stop' is given twice"),
        ("nodes:\n- range: {stop: 3}\n  batch: {size: 1}", "node 0.*multiple"),
        ("nodes:\n- range:\n    stop:", "node 0: stop has no value"),
        ("nodes:\n- range: 3", "node 0: range is 3"),
        ("nodes:\n- range", "node 0 is 'range'"),
        ("nodes:\n- range: {stop: 2.5}", "node 0.*stop"),
        ("nodes:\n\t- range: {}", "line 2"),
        ("nodes:\n- range: {stop: 010}", "line 2: YAML reads 010 as 8"),
        ("nodes:\n- range: {stop: 1:30}", "line 2: YAML reads 1:30 as 90"),
        ("nodes:\n- range: {stop: 1,000}", 'no field named "000"'),
        ("nodes:\n- !!python/object/apply:os.getpid []", "constructor"),
    ],
)
def test_invalid_spec_file_error_names_cause(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(fl.InvalidArgumentError, match=f"(?s)bad.yaml.*{message}"):
        load_spec_file(tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    ("node", "dataset"),
    [
        (
            "from_arrays: {columns: [{name: on, strings: [no, 010, 1.10]}]}",
            fl.from_arrays({"on": ["no", "010", "1.10"]}),
        ),
        ("readCsv: {paths: [2024, 1e5]}", fl.read_csv(["2024", "1e5"])),
        ("read_csv: {<<: {paths: [2024]}}", fl.read_csv("2024")),
        ("map: {columns: {no: 1}}", fl.range(1).map({"no": "1"})),
        ("range: {stop: 1e6, step: 007, dtype: int64}", fl.range(0, 10**6, 7)),
        (
            "apply: {function: f, arguments: {rate: 1e-3, text: '1e-3', day: 2026-01-31, flag: yes}}",
            fl.range(1).apply("f", {"rate": 0.001, "text": "1e-3", "day": "2026-01-31", "flag": True}),
        ),
    ],
)
def test_yaml_scalar_takes_type_of_its_field(tmp_path, node, dataset):
    (tmp_path / "spec.yaml").write_text(f"nodes:\n- {node}")
    (loaded,) = load_spec_file(tmp_path / "spec.yaml").nodes
    expected = dataset.to_proto().nodes[-1]
    for tensor in expected.from_arrays.columns:
        tensor.ClearField("dtype")
        tensor.ClearField("shape")
    assert loaded == expected


def test_numeric_looking_string_survives_dump_and_load():
    document = {"arguments": ["1e5", "010", "no", 1e-9]}
    assert load_yaml(dump_yaml(document).encode()) == document
