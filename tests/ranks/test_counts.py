import pytest

from gradwatch.ranks.counts import Divergence, divergence
from gradwatch.ranks.notes import Count


def counts_of(forwards):
    """Returns what `Counts` keeps of steps with so many forwards, and one collective each."""
    counts = []
    for step, added in enumerate(forwards, 1):
        if not counts or counts[-1].forwards_per_step != added:
            counts.append(Count(step, sum(forwards[:step]), step, added, 1))
    return counts


def with_skips(*steps):
    return counts_of([2 if step in steps else 1 for step in range(1, 101)])


@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [
        ((), (51,), Divergence(51, "forward", 1, 2)),
        ((), (51, 70), Divergence(51, "forward", 1, 2)),
        ((10, 80), (20,), Divergence(80, "forward", 2, 1)),
        ((10,), (20,), None),
        ((30,), (30,), None),
    ],
)
def test_the_step_is_that_since_which_the_totals_have_never_agreed(own, other, expected):
    assert divergence(with_skips(*own), with_skips(*other), 100) == expected
