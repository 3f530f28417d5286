"""NCCL's entries, with the fields and names that torch's FlightRecorderDetail.hpp and ProcessGroupNCCL.cpp write."""

import pytest

from gradwatch.ranks.flight_recorder import Pending, oldest_of
from gradwatch.ranks.notes import Collective


def entry(number, name="nccl:all_reduce", state="scheduled", retired=False):
    return {
        "collective_seq_id": number,
        "profiling_name": name,
        "process_group": ["0", "default_pg"],
        "input_sizes": [[4, 5]],
        "is_p2p": "->" in name,
        "state": state,
        "retired": retired,
        "time_created_ns": number * 10**9,
        "timeout_ms": 600_000,
    }


def test_the_oldest_unfinished_entry_counts_though_the_host_has_queued_more():
    entries = [
        entry(1, state="completed", retired=True),
        entry(2, state="completed"),
        entry(3, state="started"),
        entry(4),
    ]
    assert oldest_of(entries) == Pending(Collective("all_reduce", "0", 3, 20), 3.0, 600.0)
    assert oldest_of(entries[:2]) is None


@pytest.mark.parametrize(
    ("recorded", "name", "number"),
    [
        ("nccl:all_reduce_barrier", "barrier", 1),
        ("nccl:_all_gather_base", "all_gather", 1),
        ("nccl:send 0->1", "send", None),
    ],
)
def test_a_collective_goes_by_the_name_that_users_know(recorded, name, number):
    collective = oldest_of([entry(1, recorded)]).collective
    assert (collective.name, collective.number) == (name, number)
