import json

import numpy as np
import pytest

import feedline as fl
from support.media import from_files

SCHEMA = {"width": "int32", "caption": "string", "scores.clip": "float64", "tags": "string[]"}
FIELDS = {"width": 640, "caption": 'é\n"x"', "scores": {"clip": 0.25}, "tags": ["a"], "exif": {"other": [1]}}


def test_every_way_of_saving_an_object_gives_the_same_fields(local):
    texts = [json.dumps(FIELDS), json.dumps(FIELDS, indent=4, ensure_ascii=False)]
    texts += [texts[1].replace("\n", "\r\n") + "\r\n", "\ufeff" + texts[0], " " + texts[0]]
    rows = local.read(from_files(json=[text.encode() for text in texts] * 300).parse_json("json", SCHEMA))
    assert rows == [{"caption": FIELDS["caption"], "scores.clip": 0.25, "tags": ["a"], "width": 640}] * 1500


def test_missing_fields_are_null_or_filled(local):
    ds = from_files(json=[b"{}", None, b'{"width": null, "caption": NaN}'])
    for row in local.read(ds.parse_json("json", SCHEMA, fill_null=-1, prefix="meta.")):
        assert (row["meta.width"], row["meta.caption"], row["meta.tags"]) == (-1, None, [])
        assert np.isnan(row["meta.scores.clip"])
    with pytest.raises(fl.InvalidArgumentError, match=r"row 0 .*fill_null="):
        local.read(ds.parse_json("json", SCHEMA))


@pytest.mark.parametrize("text", ['{"width": 1', '{"width": "wide"}', "[1]", '{"width": 1} {"width": 2}'])
def test_invalid_text_names_its_row(local, text):
    with pytest.raises((fl.DataLossError, fl.InvalidArgumentError), match="row 70 of column 'json'"):
        local.read(fl.from_arrays({"json": ['{"width": 1}'] * 70 + [text]}).parse_json("json", {"width": int}))
