"""Where a row's results go once they are merged: to the output, or to scratch if they are of one split."""

from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32

from keen_attn.kernels.attention.decoding.work import Work
from keen_attn.kernels.attention.stages.splits import Merged, SplitSums
from keen_attn.kernels.attention.weights.row_stats import NO_MAX
from keen_attn.kernels.attention.weights.scaled import Scales
from keen_attn.kernels.attention.weights.softmax import Softmax
from keen_attn.kernels.device import ptx
from keen_attn.kernels.device.tensors import GlobalTensor


@dataclass(frozen=True)
class Results:
    softmax: Softmax
    scales: Scales | None
    out: GlobalTensor
    sums: SplitSums  # whose heads are the members of a team

    def weighting(self, kv_head: Int32) -> tuple[Softmax, Float32 | None]:
        """With the size of that head's scale for keys, and any factor that gives its scores the sign."""
        if self.scales is None:
            return self.softmax, None
        scale = self.scales.for_keys(kv_head)
        size = ptx.select(scale == 0, 1.0, ptx.real("abs", scale), Float32)
        return self.softmax.rescaled(size), scale / size

    def write_split(self, work: Work, row: Int32, feature: Int32, merged: Merged) -> None:
        (offset, scale), place = merged.close(), (work.item.slot, work.index & (self.sums.heads - 1), row)
        for first in (0, 4):
            values = (x * scale for x in merged.sums[first : first + 4])
            ptx.store("global", self.sums.at(*place, feature + first), *values)
        # L2 would fetch the rest of a sector that is only partly written.
        ptx.store(
            "global", self.sums.at(*place, self.sums.width), offset, merged.shift, 0, 0, when=feature == 0
        )

    def write(self, work: Work, row: Int32, feature: Int32, merged: Merged) -> None:
        """Eight features of a finished row. Its statistics are saved as for a factor that all heads share."""
        (query, head, _), (offset, scale), sequence = work.place(row), merged.close(), work.item.sequence
        softmax, row, empty = (
            self.weighting(work.kv_head)[0],
            sequence.q_start + query,
            merged.shift == NO_MAX,
        )
        if softmax.extras.sinks is not None:
            lead = softmax.sink_lead(head, offset, merged.shift)
            scale *= ptx.select(empty, 0.0, ptx.real("rcp.approx.ftz", 1.0 + ptx.exp2(lead)), Float32)
        if self.scales is not None:
            scale *= self.scales.for_values(work.kv_head)
        self.out.store(row, head, feature, [x * scale for x in merged.sums], Boolean(True), sequence.index)
        stats = (
            softmax.lifting(merged.shift * softmax.factor + offset),
            ptx.select(empty, NO_MAX, 0.0, Float32),
        )
        saves = (softmax.stats.address != 0) & (feature == 0)
        ptx.store("global", softmax.stats.at(head, row), *stats, when=saves)
