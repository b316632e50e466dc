"""Adding the gradients of gathered keys to sums in global memory, straight from the accumulators.

The additions are bound by the network to L2, which sends a header with each line that an instruction touches.
So the lanes of two rows trade values, and the sums have the order in which eight lanes then hold 32 features.
`launch/sums.py` undoes that.

A warp waits while it issues products, and again while it issues additions. So it issues a few of each in
turn, which keeps both the tensor cores and the network busy.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.device.sm90.tiles import Tile
from keen_attn.kernels.sparse.key_sums import KeySums
from keen_attn.kernels.specs.wide import PANEL

SHARES = 4  # keys that a thread adds to
_VALUES = PANEL // 8  # that it has of each, in one panel

Pairs = list[tuple[Tile, Tile]]


@dataclass(frozen=True)
class Shares:
    """A thread's part of one panel of gradients, ready to be added."""

    addresses: cute.Tensor  # in each key's sums, or 0 for no key
    values: cute.Tensor

    @staticmethod
    def empty() -> "Shares":
        shares = Shares(
            cute.make_rmem_tensor(SHARES, Int64), cute.make_rmem_tensor(SHARES * _VALUES, Float32)
        )
        shares.addresses.fill(0)
        shares.values.fill(0.0)
        return shares

    def aim(self, sums: KeySums, keys: list[Int32]) -> None:
        for share in range(SHARES):
            key = cute.arch.shuffle_sync(keys[share // 2], ptx.lane() & 27 | share % 2 * 4)
            address = sums.row(key) + (ptx.lane() & 7) * sums.lane_bytes
            self.addresses[share] = ptx.select(key >= 0, address, 0, Int64)

    def take(self, acc: cute.Tensor, half: int, factor: Float32 | None) -> None:
        """The two shares that come from one of the thread's rows."""
        values = [acc[i + j] for i in range(half * 2, PANEL // 2, 4) for j in range(2)]
        even_row, odd_row = _trade(values if factor is None else [value * factor for value in values])
        for i, value in enumerate(even_row + odd_row, half * 2 * _VALUES):
            self.values[i] = value

    def add(self, sums: KeySums, share: int, panel: int) -> None:
        address, values = self.addresses[share], [self.values[share * _VALUES + i] for i in range(_VALUES)]
        sums.add_if(address != 0, address + panel * PANEL * sums.size, values)

    def add_last(self, sums: KeySums, *shares: int) -> None:
        """Those of the last panel, or else all of it."""
        for share in shares or range(SHARES):
            self.add(sums, share, sums.width // PANEL - 1)


def add_all_but_last(
    sums: KeySums,
    shares: Shares,
    keys: list[Int32],
    operands: Callable[[int], Pairs],
    factor: Float32 | None,
    release: Callable[[], None] = ptx.idle,
) -> None:
    """For a warpgroup, whose `shares` are left with the last panel. `keys` are the thread's two rows, or -1.

    It asks for a panel's `operands` once all earlier products have ended, and calls `release` after the last.
    """
    factor, accs = sums.in_units(factor), [tiles.accumulator(PANEL) for _ in range(sums.width // PANEL)]
    shares.aim(sums, keys)
    tiles.multiply(accs[0], operands(0), (True, True), False)
    for panel, acc in enumerate(accs[:-1]):
        warpgroup.wait_group(0)
        shares.take(acc, 0, factor)
        for share, part in enumerate(_in_parts(operands(panel + 1))):
            if share == 2:
                shares.take(acc, 1, factor)
            tiles.multiply(accs[panel + 1], part, (True, True), share > 0)
            shares.add(sums, share, panel)
    warpgroup.wait_group(0)
    release()
    for half in range(2):
        shares.take(accs[-1], half, factor)


def _in_parts(pairs: Pairs) -> list[Pairs]:
    """The same sum of products, with a part for each share."""
    steps = [(a.take_rows(row, 16), b.take_rows(row, 16)) for a, b in pairs for row in range(0, a.rows, 16)]
    count = len(steps) // SHARES
    return [steps[first : first + count] for first in range(0, len(steps), count)]


def _trade(values: list[Float32]) -> tuple[list[Float32], list[Float32]]:
    """Shares of an even row and of the next. Of each 32 features, the even row's lanes get the first 16."""
    odd, even_row, odd_row = ptx.lane() & 4 != 0, [], []
    for first, second in ((values[i], values[i + 4]) for i in range(len(values)) if not i & 4):
        received = cute.arch.shuffle_sync_bfly(ptx.select(odd, first, second, Float32), 4)
        even_row.append(ptx.select(odd, received, first, Float32))
        odd_row.append(ptx.select(odd, second, received, Float32))
    return even_row, odd_row
