"""Recognizes the columns that contain training labels, whose padding must not be a valid class or token id."""

import re

#: The label that the losses of PyTorch and Hugging Face ignore.
IGNORE_INDEX = -100

_LABEL_NAME = re.compile(r"(.*[_./])?(label|target)(s|_ids)?", re.IGNORECASE)


def is_label_name(name: str) -> bool:
    return _LABEL_NAME.fullmatch(name) is not None
