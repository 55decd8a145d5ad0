"""Elements as built-in Python values, which compare with ==."""

import hashlib

import numpy as np

import feedline as fl


def to_python(value):
    if isinstance(value, dict):
        return {name: to_python(item) for name, item in value.items()}
    if isinstance(value, fl.Sparse):
        return {"indices": value.indices.tolist(), "values": value.values.tolist(), "dense_shape": [*value.dense_shape]}
    if isinstance(value, np.ndarray | np.generic | fl.Ragged):
        return value.tolist()
    return value


def get_column(elements, name="value"):
    return [to_python(element[name]) for element in elements]


def flatten_batches(batches, name="value"):
    return [row for batch in get_column(batches, name) for row in batch]


def compute_elements_digest(elements):
    return hashlib.sha256(repr([to_python(element) for element in elements]).encode()).hexdigest()[:16]
