"""The sweeps of attention on datacenter Blackwell."""

from dataclasses import dataclass
from typing import Literal

from keen_attn.kernels.specs.attention import MAX_STAGES, Output, Tiling

TENSOR_COLUMNS = 512


@dataclass(frozen=True)
class BlackwellSweep(Tiling):
    family, chains, residents = "sm100", True, 1

    outputs: tuple[Output, ...]
    rows: Literal[64, 128, 256]
    tile_columns: int
    column_stages: tuple[int, int]
    row_stages: tuple[int, int] = (1, 1)
    slices: int = 1
    sums_mean: bool = False  # whether a mean key is summed beside `dq`

    def __post_init__(self) -> None:
        assert 2 <= self.column_stages[0] and max(self.column_stages) <= MAX_STAGES
        assert self.column_stages[1] > 1 or 1 not in self.summed, "it would wait for a buffer that it holds"
        assert self.row_parts == 1 or not self.differentiates
        assert self.slices <= 4 and not self.adds_dq

    @property
    def tile_rows(self) -> int:
        return self.rows

    @property
    def row_parts(self) -> int:
        return max(self.rows // 128, 1)

    @property
    def compute_warps(self) -> int:
        return min(self.rows // 16, 8)

    @property
    def summed(self) -> tuple[int, ...]:
        """The column operand of each accumulator."""
        return tuple(int(name in ("out", "dv")) for name in self.outputs) + (0,) * self.sums_mean

    @property
    def shares_gradients(self) -> bool:
        """Whether all steps use one buffer for their weights' gradients, having no spare lanes for them."""
        return self.differentiates and self.rows > 64

    @property
    def score_columns(self) -> int:
        """Of tensor memory, for two buffers of scores and the weights' gradients."""
        return self.tile_columns * (2 + self.shares_gradients)

    def held(self, widths: tuple[int, int]) -> tuple[int, int]:
        """How many leading features of each row operand fit in tensor memory, beside scores and sums."""
        if self.row_parts > 1:
            return 0, 0
        sums = [widths[i] // self.slices for i in self.summed]

        def fit(operand: int, taken: int) -> int:
            room = TENSOR_COLUMNS - self.score_columns - taken
            return min(widths[operand], max(room, 0) // 32 * 64) if operand <= self.differentiates else 0

        if self.rows == 64:  # each operand has half of the lanes, with at most one accumulator
            return fit(0, sums[0]), fit(1, sum(sums[1:]))
        second = fit(1, sum(sums))  # it is loaded first, so it gains most from a buffer that is free early
        return fit(0, sum(sums) + second // 2), second

    def reads_rows_once(self, operand: int, widths: tuple[int, int]) -> bool:
        """Whether a row operand is held whole, which frees its buffer for the next item at once."""
        return self.held(widths)[operand] == widths[operand]
