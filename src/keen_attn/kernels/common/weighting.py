"""How scores become weights, and how that is differentiated. Kernels call this while tracing."""

from dataclasses import dataclass

from cutlass import Float32

from keen_attn.kernels.common import ptx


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

    def weigh(self, score: Float32) -> tuple[Float32, Float32]:
        """The weight, and the slope that `gradient` needs: 2 silu' - 1."""
        half = score * self.half_alpha
        tanh = ptx.asm("tanh.approx.f32 %0, %1;", half, returns=[Float32])
        weight = half * tanh + half
        return weight, weight * (1.0 - tanh) + tanh

    def gradient(self, slope: Float32, weight_gradient: Float32) -> Float32:
        return weight_gradient * slope + weight_gradient
