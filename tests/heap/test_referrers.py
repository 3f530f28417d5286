import sys

from gradwatch.heap import referrers


def test_a_heap_that_has_grown_past_the_limit_is_not_scanned(monkeypatch):
    monkeypatch.setattr(referrers, "_MAX_HEAP_BLOCKS", sys.getallocatedblocks() + 100_000)
    assert referrers.can_scan()
    _objects = [object() for _ in range(1_000_000)]
    assert not referrers.can_scan()
