"""Imports the frameworks once, and then forks the ranks of each job that it reads from standard input.

A job is a line of JSON with `argv`, `environments` (one for each rank) and `log_path`. The reply is the exit codes.
Feedline is imported only after the fork, because gRPC does not survive one.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import sys
import time

PRELOADED_MODULES = [
    "accelerate",
    "lightning",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
    "trl.trainer.sft_trainer",
]
JOB_TIMEOUT_SECONDS = 240


def run_rank(argv, environment, log_path):
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log_descriptor, descriptor)
    os.environ.update(environment)
    sys.argv, sys.path[0] = argv, os.path.dirname(argv[0])
    runpy.run_path(argv[0], run_name="__main__")


def run_job(argv, environments, log_path):
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + JOB_TIMEOUT_SECONDS
    ranks = [context.Process(target=run_rank, args=(argv, environment, log_path)) for environment in environments]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(max(deadline - time.monotonic(), 0))
        rank.kill()
        rank.join()
    return [rank.exitcode for rank in ranks]


def main():
    with contextlib.redirect_stdout(sys.stderr):
        for name in PRELOADED_MODULES:
            with contextlib.suppress(ModuleNotFoundError):  # The tests that need it are skipped.
                importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        print(json.dumps(run_job(**json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
