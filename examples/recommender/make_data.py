"""Writes a synthetic click log and a vocabulary of countries: python make_data.py DIRECTORY"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

COUNTRIES = ["br", "de", "in", "jp", "ng", "us"]
ITEM_COUNT = 200


def make_data(output_directory: Path, event_count: int = 40_000) -> None:
    rng = np.random.default_rng(0)
    item, price = rng.integers(0, ITEM_COUNT, event_count), rng.lognormal(3, 1, event_count).astype(np.float32)
    logits = rng.normal(0, 1.5, ITEM_COUNT)[item] - 0.8 * (np.log(price) - 3)
    table = pa.table(
        {
            "event_id": np.arange(event_count),
            "user": [f"user-{index}" for index in rng.integers(0, 5000, event_count)],
            "item": [f"item-{index}" for index in item],
            "country": rng.choice([*COUNTRIES, "aq", None], event_count).tolist(),
            "price": price,
            "age": pa.array(rng.uniform(16, 80, event_count).astype(np.float32), mask=rng.random(event_count) < 0.1),
            "history": [
                [f"item-{index}" for index in rng.integers(0, ITEM_COUNT, size)]
                for size in rng.integers(0, 30, event_count)
            ],
            "tags": [[f"tag-{index % 17}", f"brand-{index % 41}"][: index % 3] for index in item],
            "is_bot": rng.random(event_count) < 0.03,
            "clicked": rng.random(event_count) < 1 / (1 + np.exp(-logits)),
        }
    )
    # Duplicates 5% of the events, as at-least-once logging does.
    row_indices = np.sort(np.concatenate([np.arange(event_count), rng.integers(0, event_count, event_count // 20)]))
    (output_directory / "clicks").mkdir(parents=True, exist_ok=True)
    for day, day_indices in enumerate(np.array_split(row_indices, 4)):
        pq.write_table(table.take(day_indices), output_directory / "clicks" / f"day-{day}.parquet")
    (output_directory / "countries.txt").write_text("".join(f"{code}\n" for code in COUNTRIES))


if __name__ == "__main__":
    make_data(Path(sys.argv[1]))
