import numpy as np

import feedline as fl
from support.values import get_column


def test_vocabulary_gives_entry_index_oov_bucket_or_default(local, write_table, tmp_path):
    dataset = write_table(w=[["b", "zebra"], [None, "", "a"]])
    assert get_column(local.read_elements(dataset.vocabulary("w", ["a", "b", ""])), "w") == [[1, 3], [3, 2, 0]]
    assert get_column(local.read_elements(dataset.vocabulary("w", ["a"], default_id=-1, output="id")), "id") == [
        [-1, -1],
        [-1, -1, 0],
    ]
    (tmp_path / "words.txt").write_bytes(b"\xef\xbb\xbfa\r\n\r\nb")
    assert get_column(local.read_elements(dataset.vocabulary("w", "words.txt")), "w") == [[2, 3], [3, 1, 0]]
    large = fl.from_arrays({"n": np.array([2**64 - 1, 5], np.uint64)})
    assert get_column(local.read_elements(large.vocabulary("n", np.array([-1, 5]))), "n") == [2, 1]


def test_large_vocabulary_is_exact_and_in_fingerprint(local, tmp_path):
    path = tmp_path / "words.txt"
    path.write_text("".join(f"word {number}\n" for number in range(0, 400_000, 2)))
    dataset = fl.range(400_000).map({"w": "f'word {value}'"}).vocabulary("w", path, default_id=-1).batch(400_000)
    (batch,) = local.read_elements(dataset)
    np.testing.assert_array_equal(batch["w"], np.where(batch["value"] % 2, -1, batch["value"] // 2))
    before = local.describe(dataset).fingerprint
    # One entry changes, far from either end, and the size stays.
    path.write_text(path.read_text().replace("word 123456\n", "word 123457\n"))
    assert local.describe(dataset).fingerprint[1] != before[1]
