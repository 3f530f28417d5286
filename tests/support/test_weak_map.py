import sys

from gradwatch.support.weak_map import WeakMap


class Key:
    """Equal to everything, and so with no hash, as a user's dataclass may be."""

    def __eq__(self, other):
        return True


def test_keys_are_told_apart_by_identity():
    first, second, notes = Key(), Key(), WeakMap()
    notes[first] = 1
    assert (notes.get(second), notes.setdefault(first, 2), notes.setdefault(second, 3)) == (None, 1, 3)
    notes[first] = 4
    assert notes.values() == [4, 3]
    notes.discard(first)
    assert list(map(id, notes.living_keys())) == [id(second)]


def test_an_entry_goes_with_its_key_and_no_python_code_runs():
    key, notes, events = Key(), WeakMap(), []
    notes[key] = "note"
    sys.setprofile(lambda frame, event, _: events.append(event))
    del key
    sys.setprofile(None)
    assert len(notes) == 0
    assert "call" not in events
