import random

import pytest

from gradwatch.ranks import board
from gradwatch.ranks.exchange import Exchange
from gradwatch.ranks.notes import Note
from tests.ranks.ring import IN_ALL_REDUCE, IN_BARRIER, SAVING, Ring


@pytest.mark.parametrize("seed", range(20))
def test_the_board_accounts_for_every_rank(seed):
    chance = random.Random(seed)
    size = chance.choice([2, 3, 8, 64])
    odd = {rank: chance.choice([IN_BARRIER, SAVING]) for rank in chance.sample(range(1, size), min(size - 1, 3))}
    ring = Ring(size)
    ring.stand(IN_ALL_REDUCE, odd)
    stretches = board.stretches(ring.exchanges[0].board_for(IN_ALL_REDUCE), size)
    assert {rank: stretch.place for stretch in stretches for rank in stretch.ranks} == ring.places


def test_a_ranks_requests_do_not_grow_with_the_ranks():
    def most_requests(size):
        ring = Ring(size)
        ring.stand(IN_ALL_REDUCE, {5: SAVING})
        return max(exchange.store.requests for exchange in ring.exchanges)

    assert most_requests(512) == most_requests(16)


def test_the_keys_do_not_grow_with_the_stalls():
    ring = Ring(8)
    for steps in range(20):
        ring.stand(IN_ALL_REDUCE._replace(steps=steps), {steps % 8: SAVING})
        ring.stand(None, {}, rounds=1)
    assert ring.store.num_keys() == 8 + 1


def test_a_stall_that_is_over_leaves_nothing_on_the_board():
    ring = Ring(8)
    ring.stand(IN_ALL_REDUCE, {5: SAVING})
    ring.stand(None, {}, rounds=1)
    ring.stand(IN_ALL_REDUCE, {})
    assert ring.exchanges[0].board_for(IN_ALL_REDUCE) == {}


def test_a_full_board_keeps_the_rank_that_does_not_wait():
    ring = Ring(128)
    ring.stand(IN_ALL_REDUCE, dict.fromkeys(range(0, 128, 2), IN_BARRIER) | {101: SAVING})
    stretches = board.stretches(ring.exchanges[1].board_for(IN_ALL_REDUCE), 128)
    assert board.Stretch([101], SAVING) in stretches


def test_the_note_of_an_earlier_attempt_is_not_believed():
    ring = Ring(2)
    ring.stand(IN_ALL_REDUCE, {1: SAVING})
    restarted = Exchange(ring.exchanges[0].store, 0, 2, born=ring.exchanges[0].notes[1].written + 1)
    restarted.read()
    assert restarted.notes == {1: Note()}
