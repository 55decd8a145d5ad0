"""Writing texts as the files of a new directory, and reading them."""

import itertools

from support.values import to_python

_NUMBERS = itertools.count()


def write_files(root, *texts):
    directory = root / f"set{next(_NUMBERS)}"
    directory.mkdir()
    for index, text in enumerate(texts):
        (directory / f"part{index}").write_bytes(text.encode() if isinstance(text, str) else text)
    return directory


def create_file_reader(local, root):
    def read_files(reader, *texts, server=local, **options):
        return server.read(reader(write_files(root, *texts), **options))

    return read_files


def assert_resumes_everywhere(server, dataset, expected):
    name = server.describe(dataset).name
    stream = server.stream(name)
    states = [stream.state_dict(), *(stream.state_dict() for _ in stream)]
    assert len(states) == len(expected) + 1
    for index, state in enumerate(states):
        assert [*map(to_python, server.stream(name, state=state))] == expected[index:]
