"""How scores become weights, and how that is differentiated. Kernels call this while tracing."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32

from keen_attn.kernels.common import ptx


def _tanh(x: cute.TensorSSA) -> cute.TensorSSA:
    """As inline PTX, so that it stays between the waits where the kernel put it."""
    result = cute.make_rmem_tensor(x.shape, Float32)
    for i in range(cute.size(result)):
        result[i] = ptx.asm("tanh.approx.f32 %0, %1;", x[i], returns=[Float32])
    return result.load()


@dataclass(frozen=True)
class Silu:
    """HSTU's weights. With h = x / 2 and t = tanh(h): silu(x) = h + h t, for one special-function operation.

    The constant factors go on the fp32 accumulators, so that 16-bit weights do not underflow.
    """

    half_alpha: Float32
    hidden: Float32  # a score that saturates tanh at -1, so that its weight and its gradient are exactly 0
    value_scale: Float32  # for sums of weights times values
    score_scale: Float32  # for sums of `gradient` times queries or keys

    @staticmethod
    def of(alpha: Float32, scale: Float32) -> "Silu":
        # An alpha this small rounds every weight to 0, and every gradient of a score with it.
        vanishes = (alpha < 1e-34) & (alpha > -1e-34)
        hidden = ptx.select(vanishes, 0.0, Float32(-256.0) / alpha, Float32)
        return Silu(alpha * 0.5, hidden, scale, alpha * scale * 0.5)

    def weigh(self, scores: cute.TensorSSA) -> tuple[cute.TensorSSA, cute.TensorSSA]:
        """The weights, and what `gradient` needs of them: 2 silu' - 1."""
        half = scores * self.half_alpha
        tanh = _tanh(half)
        weights = half * tanh + half
        return weights, weights * (1.0 - tanh) + tanh

    def gradient(self, slopes: cute.TensorSSA, weight_gradients: cute.TensorSSA) -> cute.TensorSSA:
        return weight_gradients * slopes + weight_gradients
