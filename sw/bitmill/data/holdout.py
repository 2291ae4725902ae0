"""Choosing test samples from data that has no test split. Each rule is the same on any machine."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from bitmill.data.splits import Labels, Part

_SHARE = 0.2
_LIMIT = int(_SHARE * 2**64).to_bytes(8)


def by_hash(labels: Labels, keys: Iterable[object]) -> dict[Part, Labels]:
    """Return the indices of each part.

    A sample is for testing if its key's hash is in the lowest fifth.

    So adding samples never moves one from training to testing. A class with no such sample gives
    its lowest, and a class with no other keeps its highest.
    """
    chosen = []
    for members in _ranked(labels, keys):
        count = max(1, sum(digest < _LIMIT for digest, _ in members))
        chosen += members[: min(count, len(members) - 1)]
    return _parts(len(labels), chosen)


def by_rank(labels: Labels, keys: Iterable[object]) -> dict[Part, Labels]:
    """Return the indices of each part, with exactly a fifth of each class for testing.

    It suits only data that never grows. Runs of version 1 used it for all data.
    """
    chosen = []
    for members in _ranked(labels, keys):
        chosen += members[: min(max(1, round(len(members) * _SHARE)), len(members) - 1)]
    return _parts(len(labels), chosen)


def _ranked(labels: Labels, keys: Iterable[object]) -> list[list[tuple[bytes, int]]]:
    """List each class's samples, as their key's hash and their index, sorted by the hashes."""
    classes = defaultdict(list)
    for index, (label, key) in enumerate(zip(labels.tolist(), keys, strict=True)):
        classes[label].append((hashlib.sha256(ascii(key).encode()).digest(), index))
    return [sorted(members) for members in classes.values()]


def _parts(count: int, chosen: list[tuple[bytes, int]]) -> dict[Part, Labels]:
    test = np.zeros(count, bool)
    test[[index for _, index in chosen]] = True
    return {"train": np.flatnonzero(~test), "test": np.flatnonzero(test)}
