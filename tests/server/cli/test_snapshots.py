"""feedline snapshots"""

import json

import feedline as fl


def test_commit_is_listed_inspected_exported_imported_and_deleted(get_output, client):
    client.create("ds", fl.range(100).shuffle().batch(4))
    with client.stream("ds", consumer="job") as stream:
        next(stream)
        stream.commit("first")
    assert get_output("snapshots", "ds").split()[5:9] == ["job", "first", "0", "4"]
    assert get_output("snapshots", "inspect", "ds", "job", "--json").items() >= {"row": 4, "versions": [1]}.items()
    exported = get_output("snapshots", "export", "ds", "job", "--label", "first")
    assert json.loads(exported) == stream.state_dict()
    get_output("snapshots", "import", "ds", "copy", "-", stdin=exported)
    assert get_output("snapshots", "rm", "ds", "job") == "Deleted 1 commit\n"
    snapshots = get_output("snapshots", "ls", "ds", "--json")
    assert [(snapshot["consumer"], snapshot["row"]) for snapshot in snapshots] == [("copy", 4)]


def test_rm_with_empty_label_deletes_nothing(run_command, client):
    client.create("ds", fl.range(100))
    client.stream("ds", consumer="job").commit("first")
    assert "the label is empty" in run_command("snapshots", "rm", "ds", "job", "--label", "").stderr
    assert len(client.snapshots("ds")) == 1
