"""Works out the life of every block of memory in one step, and the bytes in use if some blocks lived differently.

A position is the number of one of the recorded events, counted from 1. Position 0 is the time before the step.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, groupby
from operator import add

from gradwatch.profiles import PHASES
from gradwatch.profiling.chrome_trace import Event

# A start, a stop and a size: that many more bytes are in use from the first position up to the second.
Change = tuple[int, int, int]

_MAX_OUTLINE_POINTS = 240


@dataclass(eq=False)
class Block:
    """One allocation, with the positions at which it was made and freed."""

    size: int
    # 0 if it was there before the step.
    born: int
    # The log's `end` if it is still there after the step.
    died: int

    def gone(self, start: int, stop: int) -> Change:
        """Returns the change by which this block is absent between two positions."""
        return max(start, self.born), min(stop, self.died), -self.size

    def grown(self, extra_bytes: int) -> Change:
        """Returns the change by which this block is larger for all of its life."""
        return self.born, self.died, extra_bytes


class BlockLog:
    """The blocks of one step, built from its recorded events.

    `earlier` has the size of each block that was there before the step, by address. `releases` has those addresses by
    the mark that is made when each is freed. `phases` has the phase that begins at some marks, where None is
    gradwatch's own work. `base` is the bytes of all else that was on a device, and is None for the CPU.
    """

    def __init__(
        self,
        events: Sequence[Event],
        earlier: Mapping[int, int],
        releases: Mapping[int, int],
        phases: Mapping[int, int | None],
        base: int | None,
    ) -> None:
        self.end = len(events) + 1
        self.blocks: list[Block] = []
        # The position of each mark.
        self.positions: dict[int, int] = {}
        # The positions at which each node of the backward began and ended, by the node's number.
        self.nodes: dict[int, tuple[int, int]] = {}
        # The positions at which AccumulateGrad nodes began.
        self.accumulations: list[int] = []
        # The phase at each position.
        self.phases: list[int | None] = [None]
        # A device's allocator tells of every release. The CPU's does not, and may repeat one from an earlier recording.
        self._hears_every_release = base is not None
        self._base = base or 0
        self._by_address: dict[int, list[Block]] = {}
        self._levels: list[int] | None = None
        self._live = {address: self.add(address, size) for address, size in earlier.items()}
        phase = None
        for position, (_, kind, number, size) in enumerate(events, 1):
            if kind == "mark":
                self.positions[number] = position
                phase = phases.get(number, phase)
                if number in releases and not self._hears_every_release:
                    self._note_marked_release(releases[number], position)
            elif kind == "allocation":
                self._note_allocation(number, size, position, is_ours=phase is None)
            elif kind == "accumulation":
                self.accumulations.append(position)
            elif number >= 0:
                began = self.nodes[number][0] if number in self.nodes else position
                self.nodes[number] = (began, position)
            self.phases.append(phase)

    def add(self, address: int, size: int, born: int = 0) -> Block:
        block = Block(size, born, self.end)
        self.blocks.append(block)
        at_address = self._by_address.setdefault(address, [])
        if born:
            at_address.append(block)
        else:
            at_address.insert(0, block)
        self._levels = None
        return block

    def begin_at(self, mark: int) -> None:
        """Takes what came before this mark out of every phase, and so out of the step's peaks and advice."""
        position = self.positions[mark]
        self.phases[:position] = [None] * position

    def block_at(self, address: int, mark: int) -> Block | None:
        """Returns the block that was alive at this address when the mark was made."""
        blocks = self._by_address.get(address, ())
        position = self.positions[mark]
        index = bisect_right(blocks, position, key=lambda block: block.born)
        return blocks[index - 1] if index and blocks[index - 1].died > position else None

    def earliest(self, address: int) -> Block | None:
        """Returns the block that was at this address before the step."""
        blocks = self._by_address.get(address)
        return blocks[0] if blocks and not blocks[0].born else None

    @property
    def levels(self) -> list[int]:
        """The bytes in use at each position."""
        if self._levels is None:
            in_blocks = self._running_sum((block.born, block.died, block.size) for block in self.blocks)
            self._levels = [self._base + level for level in in_blocks]
        return self._levels

    def peaks(self) -> list[int | None]:
        """Returns the highest level in each phase."""
        return [
            max(compress(self.levels, (phase == wanted for phase in self.phases)), default=None)
            for wanted in range(len(PHASES))
        ]

    def changed(self, changes: Iterable[Change]) -> Iterable[int]:
        """Returns the levels as they would be with these changes."""
        return map(add, self.levels, self._running_sum(changes))

    def outline(self) -> tuple[tuple[str, int], ...]:
        """Returns the levels, each with its phase, thinned to a few points that keep every peak."""
        points = [(phase, level) for phase, level in zip(self.phases, self.levels, strict=True) if phase is not None]
        # An optimizer makes many small tensors, which would take up most of the width.
        resolution = max(self.levels) // _MAX_OUTLINE_POINTS + 1
        points = [max(alike) for _, alike in groupby(points, key=lambda point: (point[0], point[1] // resolution))]
        stride = math.ceil(len(points) / _MAX_OUTLINE_POINTS) or 1
        highest = (max(points[at : at + stride], key=lambda point: point[1]) for at in range(0, len(points), stride))
        return tuple((PHASES[phase], level) for phase, level in highest)

    def _note_marked_release(self, address: int, position: int) -> None:
        block = self._live.get(address)
        if block and not block.born:
            block.died = position
            del self._live[address]

    def _note_allocation(self, address: int, size: int, position: int, is_ours: bool) -> None:
        """Notes a new block or, if `size` is negative, a release. Either ends the block that was at the address."""
        is_release_on_device = size < 0 and self._hears_every_release
        if block := self._live.pop(address, None):
            block.died = position
            if is_release_on_device and not block.born:
                # Only the release tells to what size the allocator had rounded a block from before the step.
                rounding = -size - block.size
                block.size += rounding
                self._base -= rounding
        elif is_release_on_device and address not in self._by_address:
            # This block was part of the base.
            self.add(address, -size).died = position
            self._base += size
        if size > 0:
            # gradwatch's own few blocks are left out, unless the device's counter has them.
            counted_size = 0 if is_ours and not self._hears_every_release else size
            self._live[address] = self.add(address, counted_size, position)

    def _running_sum(self, changes: Iterable[Change]) -> Iterable[int]:
        differences = [0] * (self.end + 1)
        for start, stop, size in changes:
            if start < stop:
                differences[start] += size
                differences[stop] -= size
        return accumulate(differences[:-1])
