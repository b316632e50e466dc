"""Alibaba's TorchEasyRec, which has a PyTorch, a Triton and a CUTLASS form of HSTU attention."""

from importlib.util import find_spec

from torch import Tensor
from torch.fx import Proxy

from keen_attn.compat import _triton_passes as passes
from keen_attn.compat import fbgemm, meta
from keen_attn.compat._replacing import Replacement, load, mismatch, replace
from keen_attn.compat._shared import CAUSAL, UNMASKED, check_divisor, refuse, surely
from keen_attn.ops.arguments import check_int, check_offsets
from keen_attn.ops.modes import as_node

__all__ = ["install"]

_LIBRARY = "TorchEasyRec"


def install() -> None:
    """Run the attention of every `STULayer` in this process on this library, under any `Kernel`.

    The wheel that holds `hstu` and `hstu.hstu_ops_gpu` is not needed. It raises `UnsupportedError`, and
    changes nothing, if TorchEasyRec's functions are not the ones that it knows.
    """
    replacements = [
        Replacement(hstu_mha, "tzrec.ops.hstu_attention", "tzrec.ops.hstu_compute"),
        Replacement(delta_hstu_mha, "tzrec.ops.hstu_attention", "tzrec.modules.gr.stu"),
    ]
    if find_spec("triton") is not None:  # without it, the fused layer cannot be imported or run
        triton = "tzrec.ops._triton"
        fused = f"{triton}.triton_hstu_attention", f"{triton}.triton_hstu_preprocess_and_attention"
        replacements += [
            Replacement(each, *fused) for each in (triton_hstu_attention_fwd, triton_hstu_attention_bwd)
        ]
    cutlass = load(_LIBRARY, "tzrec.ops._cuda.cutlass_hstu_attention")
    if "hstu_attn_varlen_func" not in vars(cutlass):  # it is None without the wheel
        raise mismatch(_LIBRARY, f"{cutlass.__name__} does not import hstu_attn_varlen_func")
    replace(_LIBRARY, replacements)
    vars(cutlass).update(hstu_attn_varlen_func=fbgemm.hstu_attn_varlen_func)


def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False,
    kernel: object = None,
    enable_tma: bool = False,
    attn_func: Tensor | None = None,
    scaling_seqlen: int = -1,
) -> Tensor:
    """`attn_func` is the whole mask, except under `Kernel.CUTLASS`, where it restricts FBGEMM's."""
    if isinstance(q, Proxy):
        return as_node(hstu_mha, q, locals())
    divisor = _divisor(scaling_seqlen, max_seq_len, q)
    if attn_func is None:
        mask = num_targets, None, max_attn_len, contextual_seq_len, min_full_attn_seq_len
        return meta.hstu_mha(divisor, alpha, q, k, v, seq_offsets, causal, dropout_pr, training, *mask)

    meta.refuse_dropout(dropout_pr, training)
    packing = seq_offsets, seq_offsets, None, None, max_seq_len, max_seq_len, divisor
    if getattr(kernel, "name", None) != "CUTLASS":
        return fbgemm.hstu_attn_varlen_func(q, k, v, *packing, None, None, 1, UNMASKED, alpha, func=attn_func)
    if not causal or max_attn_len > 0:
        raise ValueError(
            "attn_func under Kernel.CUTLASS needs causal=True and max_attn_len=0, "
            f"got {causal} and {max_attn_len}"
        )
    contexts = None
    if check_int("contextual_seq_len", contextual_seq_len, 0) > 0:
        contexts = seq_offsets.new_full((check_offsets("seq_offsets", seq_offsets),), contextual_seq_len)
    return fbgemm.hstu_attn_varlen_func(
        q, k, v, *packing, contexts, num_targets, 1, CAUSAL, alpha, func=attn_func
    )


def delta_hstu_mha(
    max_seq_len: int,
    alpha: float,
    delta_q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    kernel: object = None,
    enable_tma: bool = False,
    scaling_seqlen: int = -1,
) -> Tensor:
    if isinstance(delta_q, Proxy):
        return as_node(delta_hstu_mha, delta_q, locals())
    mask = num_targets, max_attn_len, contextual_seq_len
    divisor = _divisor(scaling_seqlen, max_seq_len, delta_q)
    return meta.delta_hstu_mha(divisor, alpha, delta_q, k, v, seq_offsets, *mask)


def triton_hstu_attention_fwd(
    N: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool,
    num_targets: Tensor | None,
    max_attn_len: int,
    contextual_seq_len: int,
    sort_by_length_indices: Tensor | None,
    enable_tma: bool,
    scaling_seqlen: int = -1,
) -> Tensor:
    _refuse_both_ways(causal)
    mask = num_targets, max_attn_len, contextual_seq_len
    options = passes.causal_options(q, _divisor(scaling_seqlen, N, q), alpha, *mask)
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
    causal: bool,
    contextual_seq_len: int,
    sort_by_length_indices: Tensor | None,
    enable_tma: bool,
    scaling_seqlen: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    _refuse_both_ways(causal)
    mask = num_targets, max_attn_len, contextual_seq_len
    options = passes.causal_options(q, _divisor(scaling_seqlen, N, q), alpha, *mask)
    return passes.backward(dout, (q, k, v), (dq, dk, dv), seq_offsets, options)


def _divisor(scaling_seqlen: int, max_seq_len: int, q: Tensor) -> int:
    if surely(scaling_seqlen == -1):
        return check_divisor("max_seq_len", max_seq_len, q)
    return check_divisor("scaling_seqlen", scaling_seqlen, q)


def _refuse_both_ways(causal: bool) -> None:
    refuse({"causal=False in the passes of TorchEasyRec's fused Triton layer": not causal})
