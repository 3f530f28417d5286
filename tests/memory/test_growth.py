import pytest

from gradwatch.memory.growth import Growth
from tests.kit import MIB


def searched_at(steps, size_at):
    growth = Growth(steps[0], size_at(steps[0]))
    for step in steps[1:]:
        growth.add(step, size_at(step), lost_an_item=False)
    return growth


@pytest.mark.parametrize("between", [82, 85, 89])
def test_a_search_between_two_rises_does_not_forget_the_earlier_ones(between):
    growth = searched_at([20, 40, 60, 81, between, 110], lambda step: step // 10 * 10 * MIB)
    assert growth.is_large_and_steady and growth.since == 20


def test_a_holder_has_stopped_once_it_misses_a_rise():
    def size_at(step):
        return min(step, 80) * MIB

    paused = searched_at([20, 40, 60, 80, 85], size_at)
    assert paused.keeps_growing and paused.next_look() == 100
    assert not searched_at([20, 40, 60, 80, 85, 100], size_at).keeps_growing
