"""What a holder of small objects is said to hold, against Python's own count of its allocations."""

import dataclasses
import json
import sys
import tracemalloc
from random import random

import numpy as np
import pytest

from gradwatch.heap.search import Search

ROWS = 20_000


@dataclasses.dataclass
class Row:
    loss: float
    text: str


def sized(holder):
    search = Search([sys._getframe()], [], (), seconds=60, alone=False).through_user_code()
    places = [place for place in search.places if list(place.up_to_root())[-1].trail.value is holder]
    return sum(place.other_bytes * place.scale() for place in places)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [random() for _ in range(ROWS)],
        lambda: [index % 10 for index in range(ROWS)],
        lambda: [0.5] * ROWS,
        lambda: [[1000 + index] * 50 for index in range(ROWS)],
        lambda: [{"loss": random(), "split": "train", "text": f"{random()}" * 9} for _ in range(ROWS)],
        lambda: [json.loads('{"question": "What is it?", "answer": 1.5}') for _ in range(ROWS)],
        lambda: [(random(), random(), f"{random()}") for _ in range(ROWS)],
        lambda: [Row(random(), f"{random()}" * 9) for _ in range(ROWS)],
        lambda: [np.ones(2) for _ in range(ROWS)],
        lambda: {f"{random()}" * 5: None for _ in range(ROWS)},
        lambda: {f"{random()}" * 5 for _ in range(ROWS)},
    ],
    ids=["floats", "labels", "one float", "padding", "dicts", "json", "tuples", "objects", "arrays", "keys", "set"],
)
def test_small_objects_are_sized_as_python_allocates_them(make):
    tracemalloc.start()
    try:
        holder = make()
        allocated, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # tracemalloc counts the bytes that were asked for, and the allocator rounds them up.
    assert 0.7 < sized(holder) / allocated < 1.4


def test_generators_and_frames_are_small():
    assert sized([(row for row in ()), (lambda: sys._getframe())()]) < 2**20
