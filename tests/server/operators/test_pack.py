import json

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from reference.media import build_pack_row, pack_best_fit, pack_by_splitting
from support.in_process import InProcessServer
from support.values import to_python


def make_documents(lengths):
    """Every token differs, and none is 0."""
    return [tokens.tolist() for tokens in np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])]


@pytest.mark.parametrize("mode", ["split", "best_fit"])
def test_resume_after_first_pack_gives_each_token_once(local, write_table, mode):
    local.create("ds", write_table(tokens=make_documents([5, 5, 5, 2])).pack("tokens", 8, mode=mode))
    stream = local.stream("ds")
    packs = [next(stream), *local.stream("ds", state=stream.state_dict())]
    tokens = np.concatenate([pack["tokens"][pack["segment_ids"] > 0] for pack in packs])
    assert sorted(tokens) == list(range(1, 18))
    first = {"split": [1, 1, 1, 1, 1, 2, 2, 2], "best_fit": [1, 1, 1, 1, 1, 2, 2, 0]}[mode]
    assert packs[0]["segment_ids"].tolist() == first
    assert packs[0]["positions"].tolist() == [0, 1, 2, 3, 4, 0, 1, 2 if mode == "split" else 0]


@pytest.mark.parametrize("block_bytes", [500, 1 << 20])
def test_large_input_matches_reference(tmp_path, write_table, block_bytes):
    documents = make_documents(np.random.default_rng(0).lognormal(2.5, 1.2, 1500).astype(int))
    local, dataset = InProcessServer(tmp_path, block_bytes=block_bytes), write_table(tokens=documents)
    for options, packs in [
        ({}, pack_by_splitting(documents, 128, False)),
        ({"mode": "best_fit", "window": 700, "on_overlong": "split"}, pack_best_fit(documents, 128, 700, "split")),
    ]:
        actual = local.read(dataset.pack("tokens", 128, **options))
        assert actual == [build_pack_row("tokens", segments, 128, 0) for segments in packs]
        assert sum(map(len, documents)) > 0.98 * 128 * len(actual)


@pytest.mark.parametrize("mode", ["split", "best_fit"])
def test_columns_are_packed_together(local, write_table, mode):
    dataset = write_table(tokens=[[1, 2], [3]], labels=[[2, 0], [4]], mask=[[True, False], [True]], other=["a", "b"])
    packs = local.read(
        dataset.pack(["tokens", "labels", "mask"], 4, mode=mode, pad={"labels": -100}, segments="lengths")
    )
    mask = [True, False, True, False]
    assert packs == [{"tokens": [1, 2, 3, 0], "labels": [2, 0, 4, -100], "mask": mask, "segment_lengths": [2, 1]}]


def test_pack_and_bucket_reject_invalid_options_and_rows(local, write_table):
    dataset = write_table(tokens=pa.array([[1], [2, 3, 4]], pa.list_(pa.uint16())), labels=[[1], [2]], text=["a", "b"])
    for invalid, message in [
        (dataset.pack("tokens", 2, mode="best_fit"), "row 1 has 3 tokens.*on_overlong="),
        (dataset.pack(["tokens", "labels"], 2), "row 1 has 3 values in 'tokens' but 1 in 'labels'"),
        (dataset.pack("tokens", 0), "length is 0"),
        (dataset.pack("text", 2), "one list of numbers"),
        (dataset.pack("tokens", 2, pad=-1), "cannot hold as uint16"),
        (dataset.pack("tokens", 2, window=5), "window only applies with mode='best_fit'"),
        (dataset.bucket("tokens"), "give size, max_tokens or both"),
        (dataset.bucket("text", 2), "must hold lists"),
        (dataset.bucket("tokens", 2, boundaries=[4, 4]), "must ascend"),
        (dataset.bucket("tokens", 2, pad_to_boundary=True), "only applies with boundaries="),
        (dataset.bucket("tokens", 8, window=4), "window is 4; it must be at least 8"),
        (dataset.bucket("tokens", max_tokens=2), "row 1 takes 3 tokens"),
    ]:
        with pytest.raises(fl.InvalidArgumentError, match=message):
            local.read(invalid)
    with pytest.raises(fl.ResourceExhaustedError, match="--max-element-bytes"):
        local.describe(dataset.pack("tokens", 10**9))


@pytest.mark.parametrize("options", [{}, {"mode": "best_fit", "window": 64, "on_overlong": "split"}])
def test_mix_filter_pack_resumes_from_four_ranks_on_three(local, tmp_path, write_table, options):
    documents = make_documents(np.random.default_rng(0).integers(0, 40, 900))
    parts = [
        write_table(tokens=documents[:600]).shuffle(seed=1),
        write_table(tokens=documents[600:]).shuffle(window=50).repeat(),
    ]
    dataset = fl.mix(parts, [0.6, 0.4]).filter("len(tokens) > 5").pack("tokens", 32, **options).batch(2)

    def read_steps(server, ranks, count, state=None):
        streams = [
            server.stream("ds", state=state, rank=rank, world_size=ranks, tail="uneven") for rank in range(ranks)
        ]
        batches = [next(stream, None) for _ in range(count) for stream in streams]
        return [to_python(batch) for batch in batches if batch], json.dumps(streams[-1].state_dict())

    other = InProcessServer(tmp_path, block_bytes=4000)
    for server in (local, other):
        server.create("ds", dataset)
    expected = local.read(dataset)
    before, state = read_steps(other, 4, 31)
    after, _ = read_steps(local, 3, len(expected), json.loads(state))
    assert len(before) == 124 < len(expected) - 100
    assert before + after == expected
    assert len(state) < 4096


@pytest.mark.parametrize("mode", ["split", "best_fit"])
@pytest.mark.parametrize(
    ("columns", "labels", "expected"),
    [
        ("tokens", "tokens", [-100, 2, 3, -100, 5, -100, -100]),
        ("tokens", "labels", [-100, -100, 13, -100, 15, -100, -100]),
        (["tokens", "labels"], "labels", [-100, -100, 13, -100, 15, -100, -100]),
    ],
)
def test_labels_are_masked_at_segment_starts_and_in_padding(local, write_table, mode, columns, labels, expected):
    dataset = write_table(
        tokens=pa.array([[1, 2, 3], [4, 5]], pa.list_(pa.uint16())), labels=[[11, -100, 13], [14, 15]]
    )
    (pack,) = local.read_elements(dataset.pack(columns, 7, mode=mode, labels=labels))
    assert list(pack) == ["tokens", "labels", "segment_ids", "positions"]
    assert (pack["labels"].tolist(), pack["labels"].dtype) == (expected, np.int64)
    assert pack["tokens"].tolist() == [1, 2, 3, 4, 5, 0, 0]


def test_cu_seqlens_and_positions_treat_padding_as_one_segment(local, write_table):
    dataset = write_table(tokens=make_documents([5, 5, 3, 1]))
    full, padded = local.read(dataset.pack("tokens", 8, mode="best_fit", segments="cu_seqlens"))
    assert (full["cu_seqlens"], full["max_seqlen"], full["positions"]) == ([0, 5, 8], 5, [0, 1, 2, 3, 4, 0, 1, 2])
    assert (padded["cu_seqlens"], padded["positions"]) == ([0, 5, 6, 8], [0, 1, 2, 3, 4, 0, 0, 1])
    assert padded["segment_ids"] == [1, 1, 1, 1, 1, 2, 0, 0]


def test_kept_columns_have_one_value_for_each_segment(local, write_table):
    dataset = write_table(tokens=make_documents([5, 0, 5, 2]), name=["a", "b", None, "d"], tags=[[1], [2], [], [3, 4]])
    packs = local.read(dataset.pack("tokens", 8, keep=["name", "tags"]))
    assert [(pack["name"], pack["tags"]) for pack in packs] == [(["a", None], [[1], []]), ([None, "d"], [[], [3, 4]])]


def test_dropped_overlong_documents_are_counted_once_across_a_resume(local, write_table):
    dataset = write_table(tokens=make_documents([9, 4, 0, 4, 9, 9, 4, 4, 9]))
    local.create("ds", dataset.pack("tokens", 4, mode="best_fit", window=2, on_overlong="drop").repeat(2))
    stream = local.stream("ds")
    states = [stream.state_dict() for _ in stream]
    assert (len(states), stream.skipped_row_count) == (8, 8)
    resumed = local.stream("ds", state=states[6])
    assert (len([*resumed]), resumed.skipped_row_count) == (1, 4)


def test_pack_rejects_invalid_labels_and_keep(local, write_table):
    dataset = write_table(tokens=[[1]], labels=[[1]], weights=[[0.5]], positions=[3])
    for options, message in [
        ({"labels": "weights"}, "labels is 'weights'.*must be integers"),
        ({"labels": "missing"}, "no column 'missing'"),
        ({"keep": "tokens"}, "both packed and in keep"),
        ({"keep": "positions"}, "adds a column 'positions' of its own"),
        ({"labels": "labels", "keep": "labels"}, "adds a column 'labels' of its own"),
    ]:
        with pytest.raises(fl.InvalidArgumentError, match=message):
            local.describe(dataset.pack("tokens", 2, **options))
    with pytest.raises(fl.InvalidArgumentError, match="adds a column 'labels' of its own"):
        local.describe(dataset.pack(["tokens", "labels"], 2, labels="tokens"))
