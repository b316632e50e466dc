"""Warps that have the same rows and a slice of the features each, for heads too wide for one's registers.

Each finds its part of the scores, and all get the sum with the same bits. No product is done twice.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm80.tiles import Tile


@dataclass(frozen=True)
class Crew:
    size: int  # 1, 2 or 4 neighbouring warps
    address: Int32  # of the block's partial sums, with four bytes for each value that a thread offers

    @property
    def index(self) -> Int32:
        return ptx.divide(ptx.thread(), 32 * self.size)

    @property
    def member(self) -> Int32:
        return (ptx.thread() >> 5) & (self.size - 1)

    def share(self, tile: Tile) -> Tile:
        """This warp's features."""
        width = tile.width // self.size
        return tile.take_features(self.member * width, width) if self.size > 1 else tile

    def _fours(self, accs: list[cute.Tensor], partner: int) -> list[tuple[cute.Tensor, range, Int32]]:
        fours = [(acc, range(i, i + 4)) for acc in accs for i in range(0, cute.size(acc), 4)]
        start = self.address + ((ptx.thread() >> 5) ^ partner) * (len(fours) * 512) + ptx.lane() * 16
        return [(*four, start + place * 512) for place, four in enumerate(fours)]

    def offer(self, accs: list[cute.Tensor]) -> None:
        """A barrier must lie between this and `collect`, and another before the next `offer`."""
        if self.size > 1:
            for acc, indices, address in self._fours(accs, 0):
                ptx.store("shared", address, *(acc[i] for i in indices))

    def collect(self, accs: list[cute.Tensor]) -> None:
        if self.size > 1:
            for places in zip(*(self._fours(accs, partner) for partner in range(1, self.size)), strict=True):
                acc, indices, _ = places[0]
                others = [ptx.load("shared", address, 4, Float32) for _, _, address in places]
                for i, *terms in zip(indices, *others, strict=True):
                    acc[i] = ptx.add_in_pairs([acc[i], *terms])

    def add_up(self, accs: list[cute.Tensor]) -> None:
        """Both steps, with the crew's own barrier between them. It takes the names from 1 on."""
        self.offer(accs)
        if self.size > 1:
            cute.arch.barrier(barrier_id=1 + self.index, number_of_threads=32 * self.size)
        self.collect(accs)
