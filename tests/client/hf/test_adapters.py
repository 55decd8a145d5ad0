"""`feedline.hf` under the real Trainer, SFTTrainer and Accelerate.

The tests are in the `*_checks.py` files. Each rank runs one of those files with pytest, in the same order.
"""

import os
from pathlib import Path

import pytest

from support.trainers.ranks import require_trainers, run_ranks, write_chat_data


@pytest.fixture(scope="module")
def chat_directory(server):
    require_trainers()
    write_chat_data(server.directory)
    return server.directory


@pytest.mark.usefixtures("client")  # It deletes the datasets afterwards.
@pytest.mark.parametrize(
    ("name", "world_size"),
    [
        ("trainer", 1),
        ("trainer", 2),
        ("evaluation", 1),
        ("evaluation", 3),
        ("language_model", 1),
        ("language_model", 2),
        ("accelerate", 1),
        ("accelerate", 2),
    ],
)
def test_checks_pass_on_every_rank(server, chat_directory, tmp_path, name, world_size):
    arguments = [
        "-q",
        "--tb=short",
        "--noconftest",
        f"--config-file={os.devnull}",
        f"--rootdir={tmp_path}",
        "--disable-warnings",
    ]
    arguments += ["--exitfirst"] * (world_size > 1)  # The other ranks would wait for one that has failed.
    run_ranks(
        [Path(pytest.__file__).with_name("__main__.py"), Path(__file__).with_name(f"{name}_checks.py"), *arguments],
        world_size,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
        SERVER_ADDRESS=server.address,
        DATA_ROOT=chat_directory,
        SHARED_DIRECTORY=tmp_path,
    ).check_success()
