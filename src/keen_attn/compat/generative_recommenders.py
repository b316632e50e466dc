"""Meta's generative recommenders, whose `STULayer` trains without calling `hstu_mha`."""

from torch import Tensor

from keen_attn.compat import _triton_passes as passes
from keen_attn.compat._replacing import Replacement, replace
from keen_attn.compat._shared import refuse
from keen_attn.compat.meta import delta_hstu_mha, hstu_mha

__all__ = ["install"]


def install() -> None:
    """Run the attention of every `STULayer` in this process on this library, under any `HammerKernel`.

    The layer's norms, projections and recomputation stay Meta's. It raises `UnsupportedError`, and changes
    nothing, if Meta's functions are not the ones that it knows.
    """
    ops = "generative_recommenders.ops"
    fused = f"{ops}.triton.triton_hstu_attention", f"{ops}.triton.triton_hstu_preprocess_and_attention"
    replace(
        "generative_recommenders",
        [
            Replacement(hstu_mha, f"{ops}.hstu_attention", f"{ops}.hstu_compute"),
            Replacement(delta_hstu_mha, f"{ops}.hstu_attention", "generative_recommenders.modules.stu"),
            Replacement(triton_hstu_attention_fwd, *fused),
            Replacement(triton_hstu_attention_bwd, *fused),
        ],
    )


def triton_hstu_attention_fwd(
    N: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None,
    max_attn_len: int,
    contextual_seq_len: int,
    sort_by_length_indices: Tensor | None,
    enable_tma: bool,
    num_softmax_heads: int,
) -> Tensor:
    _refuse_softmax(num_softmax_heads)
    options = passes.causal_options(q, N, alpha, num_targets, max_attn_len, contextual_seq_len)
    return passes.forward(q, k, v, seq_offsets, options)


def triton_hstu_attention_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None,
    N: int,
    alpha: float,
    max_attn_len: int,
    contextual_seq_len: int,
    sort_by_length_indices: Tensor | None,
    enable_tma: bool,
    num_softmax_heads: int,
) -> None:
    _refuse_softmax(num_softmax_heads)
    options = passes.causal_options(q, N, alpha, num_targets, max_attn_len, contextual_seq_len)
    passes.backward(dout, (q, k, v), (dq, dk, dv), seq_offsets, options)


def _refuse_softmax(heads: int) -> None:
    refuse({"softmax heads in HSTU attention (num_softmax_heads other than 0)": heads != 0})
