import random

from gradwatch.support.extremes import Extremes


def test_each_stretch_keeps_its_lowest_and_its_highest():
    chance = random.Random(0)
    levels = [chance.random() for _ in range(64 * 128)]
    extremes = Extremes()
    for step, level in enumerate(levels):
        extremes.add(step, None, (level,), level)
    stretches = [levels[start : start + 128] for start in range(0, len(levels), 128)]
    assert sorted(extremes.items()) == sorted([*map(min, stretches), *map(max, stretches)])


def test_any_number_of_groups_takes_bounded_room():
    extremes = Extremes()
    for step in range(50_000):
        extremes.add(step, step, (step % 7,), step)
    assert len(extremes.items()) < 2500
