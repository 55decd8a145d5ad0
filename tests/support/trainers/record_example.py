"""Runs an example, and records the token ids of each forward pass in RECORD_DIRECTORY/RANK.jsonl.

Usage: record_example.py RECORD_DIRECTORY KILL_INDEX SCRIPT [ARGUMENT...]. It dies in forward pass KILL_INDEX, if any.
"""

import itertools
import json
import os
import runpy
import signal
import sys
from pathlib import Path

import torch

_, record_directory, kill_index, *sys.argv = sys.argv
batch_indices = itertools.count()


def record_batch(module, inputs):
    if isinstance(module, torch.nn.Embedding):
        if next(batch_indices) == int(kill_index):
            os.kill(os.getpid(), signal.SIGKILL)
        with Path(record_directory, f"{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
            print(json.dumps(inputs[0].flatten().tolist()), file=file)


torch.nn.modules.module.register_module_forward_pre_hook(record_batch)
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
