"""The plugin of workers.py. Its functions hold the GIL, as most per-row Python does."""

from collections import Counter
from itertools import pairwise

import feedline as fl


@fl.function(version=1, inputs=["text"], outputs={"repetition": "float32"})
def score_repetition(row):
    """Returns the fraction of a document's word pairs that occur more than once, which text filters use."""
    words = row["text"].lower().split()
    pair_counts = Counter(pairwise(words))
    return {"repetition": sum(count for count in pair_counts.values() if count > 1) / len(words)}


@fl.function(version=1, inputs=["clicks"], outputs={"recent": "int64[16]"})
def select_recent_items(row):
    """Returns the last 16 distinct items of a click history."""
    return {"recent": [*dict.fromkeys(reversed(row["clicks"].tolist()))][:16]}
