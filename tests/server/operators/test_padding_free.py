"""batch(padding_free=True) gives the layout of Hugging Face's DataCollatorWithFlattening."""

from itertools import accumulate, batched

import numpy as np
import pytest

import feedline as fl
from reference.media import mask_labels, pack_best_fit, pack_by_splitting
from support.values import to_python

RANDOM = np.random.default_rng(0)
#: Some tokens equal the pad value.
DOCUMENTS = [RANDOM.integers(0, 4, length).tolist() for length in RANDOM.integers(0, 12, 40)]


def build_padding_free_batch(sequences, labels):
    """`labels` has a list for each of the token lists `sequences`."""
    lengths = [*map(len, sequences)]
    return {
        "input_ids": [[token for sequence in sequences for token in sequence]],
        "labels": [mask_labels(labels)],
        "position_ids": [[index for length in lengths for index in range(length)]],
        "seq_idx": [[number for number, length in enumerate(lengths) for _ in range(length)]],
        **dict.fromkeys(["max_length_q", "max_length_k"], max(lengths)),
    } | {name: [0, *accumulate(lengths)] for name in ("cu_seq_lens_q", "cu_seq_lens_k")}


@pytest.mark.parametrize("segments", ["ids", "lengths", "cu_seqlens"])
@pytest.mark.parametrize("mode", ["split", "best_fit"])
def test_packs_are_flattened_without_their_padding(local, write_table, mode, segments):
    dataset = write_table(tokens=DOCUMENTS).pack("tokens", 16, mode=mode, segments=segments)
    packs = pack_by_splitting(DOCUMENTS, 16, False) if mode == "split" else pack_best_fit(DOCUMENTS, 16, 100, "error")
    batches = ([segment for pack in group for segment in pack] for group in batched(packs, 4, strict=False))
    expected = [build_padding_free_batch(sequences, sequences) for sequences in batches]
    assert local.read(dataset.batch(4, padding_free=True)) == expected
    assert local.read(dataset.batch(4, padding_free=True).select("labels").skip(1)) == [
        {"labels": batch["labels"]} for batch in expected[1:]
    ]


def test_rows_are_sequences_without_pack(local, write_table):
    labels = [[token - 100 for token in document] for document in DOCUMENTS]
    dataset = write_table(input_ids=DOCUMENTS, labels=labels, number=range(40)).batch(20, padding_free=True)
    first, second = local.read_elements(dataset)
    assert to_python(second) == build_padding_free_batch(DOCUMENTS[20:], labels[20:]) | {"number": [*range(20, 40)]}
    assert {name: str(value.dtype) for name, value in first.items() if value.dtype != np.int64} == dict.fromkeys(
        ["seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"], "int32"
    )


def test_other_columns_of_packs_have_a_value_for_each_token_or_sequence(local, write_table):
    dataset = write_table(tokens=[[1, 2], [3], [4, 5, 6]], weights=[[0.5, 1], [2], [3, 4, 5]], name=["a", "b", "c"])
    packs = dataset.pack(["tokens", "weights"], 4, mode="best_fit", keep="name").enumerate("pack")
    (batch,) = local.read(packs.batch(2, padding_free=True))
    assert (batch["input_ids"], batch["weights"]) == ([[1, 2, 3, 4, 5, 6]], [[0.5, 1, 2, 3, 4, 5]])
    assert (batch["name"], batch["pack"]) == (["a", "b", "c"], [0, 1, 1])


def test_mixed_packs_of_different_lengths_are_flattened(local, write_table):
    documents = write_table(tokens=[[1, 2], [3]])
    packs = documents.pack("tokens", 4).concatenate(documents.pack("tokens", 5))
    sequences = [[1, 2], [3]] * 2
    assert local.read(packs.batch(2, padding_free=True)) == [build_padding_free_batch(sequences, sequences)]


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_global_batches_have_each_label_once_with_tail_padding(local, write_table, world_size):
    local.create("ds", write_table(tokens=DOCUMENTS).pack("tokens", 16, mode="best_fit").batch(1, padding_free=True))
    streams = [
        local.stream("ds", rank=rank, world_size=world_size, global_batch_size=6, tail="pad")
        for rank in range(world_size)
    ]
    labels, filler_labels = [], []
    for batch in (batch for step in zip(*streams, strict=True) for batch in step):
        stop = batch["cu_seq_lens_q"][batch["_valid"].sum()]
        labels += batch["labels"][0, :stop].tolist()
        filler_labels += batch["labels"][0, stop:].tolist()
    assert labels == mask_labels([segment for pack in pack_best_fit(DOCUMENTS, 16, 100, "error") for segment in pack])
    assert set(filler_labels) == {-100}


def test_unusable_inputs_are_rejected(local, write_table):
    documents = write_table(tokens=[[1, 2], [3]], text=["a", "b"], short=[[1], [2]])
    packs = documents.pack("tokens", 4)
    for dataset, message in [
        (documents.select("text"), "needs the token ids in a column 'tokens' or 'input_ids'"),
        (documents.select("text").rename({"text": "tokens"}), "each row must hold one list of integers"),
        (documents.rename({"short": "labels"}), "2 tokens but 1 values in column 'labels'"),
        (documents.rename({"short": "position_ids"}), "adds a column 'position_ids' of its own"),
        (documents.map({"segment_ids": "tokens * 0"}), "may not be that of packs"),
        (packs.select("tokens", "positions"), "needs the packs' column 'segment_ids'"),
        (documents.pack("tokens", 4, segments="lengths").map({"segment_lengths": "segment_lengths * 2"}), "not fit"),
    ]:
        with pytest.raises(fl.InvalidArgumentError, match=message):
            local.read(dataset.batch(2, padding_free=True))
    with pytest.raises(fl.InvalidArgumentError, match="pad only applies with padding_free=False"):
        local.read(packs.batch(2, pad=0, padding_free=True))
