"""Adding the gradients of gathered keys to sums in global memory, straight from the accumulators.

The additions are bound by the network to L2, which sends a header with each line that an instruction touches.
So the lanes of two rows trade values, and the sums have the order in which eight lanes then hold 32 features.
`launch/sums.py` undoes that.
"""

from collections.abc import Callable

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.sm90 import tiles
from keen_attn.kernels.sparse.key_sums import KeySums
from keen_attn.kernels.specs.wide import PANEL


def add(
    sums: KeySums,
    keys: list[Int32],
    start: Callable[[cute.Tensor, int], None],
    factor: Float32 | None = None,
    width: int = PANEL,
) -> None:
    """For a warpgroup. `keys` are the thread's two rows, or -1, and `start` begins a panel's product."""
    own = (ptx.lane() & 7) * sums.lane_bytes
    pairs = [[cute.arch.shuffle_sync(key, ptx.lane() & 27 | odd * 4) for odd in range(2)] for key in keys]
    factor = sums.in_units(factor)
    panels = [tiles.accumulator(width) for _ in range(sums.width // width)]
    start(panels[0], 0)
    for panel, acc in enumerate(panels):
        follows = panel + 1 < len(panels)
        if follows:
            start(panels[panel + 1], panel + 1)
        warpgroup.wait_group(int(follows))
        for half, pair in enumerate(pairs):
            values = [acc[i + j] for i in range(half * 2, width // 2, 4) for j in range(2)]
            if factor is not None:
                values = [value * factor for value in values]
            for key, share in zip(pair, _trade(values), strict=True):
                address = sums.row(key) + own
                sums.add_if(key >= 0, address + panel * width * sums.size, share)


def _trade(values: list[Float32]) -> tuple[list[Float32], list[Float32]]:
    """Shares of an even row and of the next. Of each 32 features, the even row's lanes get the first 16."""
    odd, even_row, odd_row = ptx.lane() & 4 != 0, [], []
    for first, second in ((values[i], values[i + 4]) for i in range(len(values)) if not i & 4):
        received = cute.arch.shuffle_sync_bfly(ptx.select(odd, first, second, Float32), 4)
        even_row.append(ptx.select(odd, received, first, Float32))
        odd_row.append(ptx.select(odd, second, received, Float32))
    return even_row, odd_row
