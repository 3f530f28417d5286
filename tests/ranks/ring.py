"""Many ranks' exchanges in one process, on torch's own store in memory."""

import torch.distributed as dist

from gradwatch.ranks.exchange import Exchange
from gradwatch.ranks.monitor import Stall
from gradwatch.ranks.notes import Collective, Note, Place
from gradwatch.ranks.store import Store
from gradwatch.ranks.whereabouts import Wait
from gradwatch.records import Site

BACKWARD = Site("train.py", 10, "train", "loss.backward()")
IN_ALL_REDUCE = Place(50, BACKWARD, collective=Collective("all_reduce", "0", 51, 99), in_backward=True)
IN_BARRIER = Place(50, Site("train.py", 20, "train", "dist.barrier()"), collective=Collective("barrier", "0", 51, 0))
SAVING = Place(50, Site("train.py", 30, "train", "torch.save(state, path)"))


class Ring:
    def __init__(self, size):
        self.store = dist.HashStore()
        self.exchanges = [Exchange(Store(lambda: self.store), rank, size) for rank in range(size)]
        self.places = {}

    def stand(self, usual, odd, rounds=3):
        """Has each rank stand in the usual place, or in its odd one."""
        self.places = {exchange.rank: odd.get(exchange.rank, usual) for exchange in self.exchanges}
        for _ in range(rounds):
            for exchange in self.exchanges:
                place = self.places[exchange.rank]
                exchange.post(Note(place=place), {})
                exchange.read()
                exchange.update_board(place)

    def stalls(self, seconds, timeout=600):
        for exchange in self.exchanges:
            place = self.places[exchange.rank]
            wait = Wait(seconds, timeout) if place.collective else None
            yield Stall(place, seconds, 0.1, wait, exchange.rank, exchange.size, exchange.board_for(place))
