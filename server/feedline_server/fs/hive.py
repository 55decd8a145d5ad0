"""Directories named key=value, as Hive writes them."""

import re

#: The values that an int64 partition column may have.
INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")
_PARTITION = re.compile(r"(?<=/)([^/=]+)=([^/]*)(?=/)")


def sort_paths(paths: list[str], has_partitions: bool) -> list[str]:
    """Sorts lexicographically, except that the values of an integer partition column are in numeric order."""
    if not has_partitions or not any("=" in path for path in paths):
        return sorted(paths)
    directories = {path.rpartition("/")[0] + "/" for path in paths}
    pairs = {pair for directory in directories for pair in _PARTITION.findall(directory)}
    text_keys = {key for key, value in pairs if not INTEGER_PATTERN.fullmatch(value)}

    def pad_value(match: re.Match[str]) -> str:
        return match[0] if match[1] in text_keys else f"{match[1]}={int(match[2]) + 10**18:019}"

    padded = {directory: _PARTITION.sub(pad_value, directory) for directory in directories}

    def get_sort_key(path: str) -> str:
        directory, _, name = path.rpartition("/")
        return padded[directory + "/"] + name

    return sorted(paths, key=get_sort_key)


def split_partitions(directory: str) -> tuple[str, list[str]]:
    """Returns `directory` without its trailing key=value components, and those components."""
    names: list[str] = []
    while "=" in (parts := directory.rpartition("/"))[2][1:]:
        directory = parts[0]
        names.insert(0, parts[2])
    return directory, names
