"""The DataLoader options and the helpers that the tests of `Feed` share."""

import importlib.util

WORKER_OPTIONS = [
    {},
    {"num_workers": 2, "multiprocessing_context": "fork"},
    {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
    {"num_workers": 2},
    {"num_workers": 1, "multiprocessing_context": "forkserver", "persistent_workers": True},
]
HAS_TORCH = importlib.util.find_spec("torchdata") is not None


def get_values(batches):
    return [batch["value"].tolist() for batch in batches]
