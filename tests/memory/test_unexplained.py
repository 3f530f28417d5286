"""What is left of a rise on the host beside a known holder, from the totals of two searches."""

from collections import Counter
from unittest.mock import Mock

import pytest

from gradwatch.memory.holders import SearchTotals
from gradwatch.memory.trend import Rise
from gradwatch.memory.unexplained import Unexplained
from tests.kit import MIB

STEPS = 100


def totals(step, accounted, **levels):
    return SearchTotals(step, {name: size * MIB for name, size in levels.items()}, Counter(cpu=accounted * MIB), True)


def remainder_of(holder, resident, mapped, freed):
    """The arguments are gains in MiB. At the first search, 200 MiB of the heap were free."""
    history = Mock(device="cpu")
    history.trend.rise = Rise(0, STEPS, resident * MIB / STEPS, 0.1, resident * MIB, 2**32, 0)
    holders = Mock(uncapped_bytes=holder * MIB, rate_on=lambda device: holder * MIB / STEPS)
    holders.totals = [
        totals(0, 0, cpu=500, mapped=2000, freed=200),
        totals(STEPS, holder, cpu=500 + resident, mapped=2000 + mapped, freed=200 + freed),
    ]
    unexplained = Unexplained(Mock(histories=lambda: [history]), holders, Mock(retained=0), Mock())
    unexplained._scan_for_tensors = lambda remainder: remainder
    unexplained.update(STEPS)
    return unexplained.remainders.get("cpu")


def test_the_old_copies_of_a_growing_list_are_no_second_leak():
    assert remainder_of(holder=100, resident=280, mapped=200, freed=20) is None


@pytest.mark.parametrize(("holder", "resident"), [(0, 180), (100, 500)], ids=["alone", "beside a holder"])
def test_a_leak_in_c_is_left_over(holder, resident):
    remainder = remainder_of(holder, resident, mapped=resident, freed=0)
    assert (remainder.bytes, remainder.may_be_objects) == ((resident - holder) * MIB, True)


def test_old_pages_are_told_apart_beside_a_holder():
    assert remainder_of(holder=300, resident=850, mapped=300, freed=0).fills_old_pages


def test_a_holder_does_not_hide_fragmentation():
    assert remainder_of(holder=50, resident=450, mapped=450, freed=400).is_fragmentation
