"""States of format 2, which migrations write, resume in the same order on an empty store."""

import json
import shutil
from itertools import islice

import pytest
from google.protobuf import json_format

import feedline as fl
from support.servers import ROOT
from support.values import compute_elements_digest

FIXTURE = ROOT / "tests/fixtures/state-format2"
CASES = json.loads((FIXTURE / "cases.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_migrated_state_resumes(local, tmp_path, name):
    shutil.unpack_archive(FIXTURE / "files.zip", tmp_path)
    for spec in CASES[name]["specs"]:
        local.create(name, json_format.ParseDict(spec, fl.Pipeline()), replace=True)
    assert compute_elements_digest(islice(local.stream(name, state=CASES[name]["state"]), 60)) == CASES[name]["rest"]
