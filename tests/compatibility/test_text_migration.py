"""Text sources stored in format 1 keep their rows, and new ones whose rows differ get other fingerprints."""

import gzip

import pytest

import feedline as fl
from feedline._spec.files import to_pipeline
from feedline_server.store.migrations import migrate_plan
from support.in_process import InProcessServer
from support.text_files import write_files
from support.values import get_column

SKIP = {"on_error": "skip", "max_error_rate": 1.0}
FIRST_LINE = '{"x": "a"}\n'
#: One frame with a 2 GiB window, whose content is a line like FIRST_LINE.
LARGE_WINDOW_FRAME = b'\x28\xb5\x2f\xfd\x00\xa8\x59\x00\x00{"x": "b"}\n'
TWO_COLUMNS = "x\ty\na\tb\n"


def read_split_values(plan, split_index, offset=0):
    results = plan.output._split_reader.read_split(split_index, offset, 1 << 20)
    texts = [result.block.columns["x"] for result in results if result.block.row_count]
    return [
        column.slice(row, row + 1).concat_values().tobytes().decode() for column in texts for row in range(len(column))
    ]


@pytest.mark.parametrize(
    ("reader", "first", "second", "expected"),
    [
        (fl.read_csv, TWO_COLUMNS, TWO_COLUMNS + "\t\nc\td\n", ["a", "c"]),
        (fl.read_csv, TWO_COLUMNS, 'x\ty\nc\t"d\ne\tf"\n"g" h\ti\nj\t"k\nl\tm\n', ["c"]),
        (fl.read_jsonl, FIRST_LINE, '{"x": NaN}\n{"x": "\\ud83d"}\nnull\n', ["NaN"]),
        (fl.read_jsonl, FIRST_LINE, '[\n{"x": "b"},\n{"x": "c"}\n]', ["c"]),
        (fl.read_jsonl, FIRST_LINE, "a,b\n1,2\n", []),
        (fl.read_jsonl, FIRST_LINE, b"PAR1\x15\xff", []),
        (fl.read_jsonl, FIRST_LINE, LARGE_WINDOW_FRAME, []),
        (fl.read_jsonl, FIRST_LINE, gzip.compress(b'{"x": "b"}\n{"x": "c"}', mtime=0) + bytes(99), ["b"]),
    ],
)
def test_a_migrated_plan_reads_as_format_1_did(tmp_path, reader, first, second, expected):
    server = InProcessServer(tmp_path, max_inference_bytes=5)
    stored = server.build_plan(to_pipeline(reader(write_files(tmp_path, first, second), **SKIP))).to_stored_plan()
    stored.ClearField("format")
    for name in {*stored.pins[0].inferred} - {"header", "types", "structure"}:
        del stored.pins[0].inferred[name]
    migrate_plan(stored)
    assert read_split_values(server.build_plan(stored.pipeline, stored.pins), 1) == expected


@pytest.mark.parametrize(
    ("text", "options", "is_affected"),
    [
        ('{"x": NaN}\n', {}, True),
        ('{"x": "NaN", "n": NaN, "o": {"p": "\\ud83d\\ude00"}}\n', SKIP, False),
        ('{"x": "\\ud83d"}\n', SKIP, True),
        ('{"y": "\\ud83d", "z": NaN}\n', {"columns": ["x"], **SKIP}, False),
        ('[{"x": "b"}]', SKIP, True),
        (LARGE_WINDOW_FRAME, SKIP, True),
        (LARGE_WINDOW_FRAME, {}, False),
    ],
)
def test_only_input_whose_rows_changed_adds_a_pin(local, tmp_path, text, options, is_affected):
    plan = local.build_plan(to_pipeline(fl.read_jsonl(write_files(tmp_path, FIRST_LINE, text), **options)))
    assert ({*plan.pins[0].inferred} != {"structure"}) == is_affected


def test_an_offset_inside_a_crlf_resumes_at_the_next_row(local, tmp_path):
    dataset = fl.read_csv(write_files(tmp_path, "x\r\na\r\nb\r\n"))
    assert get_column(local.read(dataset), "x") == ["a", "b"]
    assert read_split_values(local.build_plan(to_pipeline(dataset)), 0, offset=len("x\r\na\r")) == ["b"]
