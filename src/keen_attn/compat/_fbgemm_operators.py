"""The passes under FBGEMM's `hstu_attn_varlen_func`, which recsys-examples calls itself.

Each has the arguments of the operator of its name. FBGEMM picks one by the GPU, and here any runs anywhere.
"""

import torch
from torch import Tensor

from keen_attn.compat._shared import check_length, check_window, refuse
from keen_attn.compat.fbgemm import divisor_of, hstu_attn_varlen_func, mask_options
from keen_attn.ops.arguments import check_shaped
from keen_attn.ops.hstu import hstu_attention_backward

Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]  # of `q`, `k`, `v` and `rab`

_OUTPUT_DTYPES = {-1: None, 0: torch.bfloat16, 1: torch.float16}


def hstu_varlen_fwd_80(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scaling_seqlen: int = -1,
    num_contexts: Tensor | None = None,
    num_targets: Tensor | None = None,
    target_group_size: int = 1,
    window_size_left: int = -1,
    window_size_right: int = -1,
    alpha: float = 1.0,
    rab: Tensor | None = None,
    func: Tensor | None = None,
    kv_cache: Tensor | None = None,
    page_offsets: Tensor | None = None,
    page_ids: Tensor | None = None,
    last_page_lens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the `rab` to give to the backward. FBGEMM pads that, and this does not."""
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, scaling_seqlen
    mask = num_contexts, num_targets, target_group_size, (window_size_left, window_size_right)
    pages = kv_cache, page_offsets, page_ids, last_page_lens
    return hstu_attn_varlen_func(q, k, v, *lengths, *mask, alpha, rab, False, *pages, func), rab


def hstu_varlen_fwd_90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scaling_seqlen: int = -1,
    num_contexts: Tensor | None = None,
    num_targets: Tensor | None = None,
    target_group_size: int = 1,
    window_size_left: int = -1,
    window_size_right: int = -1,
    alpha: float = 1.0,
    rab: Tensor | None = None,
    func: Tensor | None = None,
    quant_mode: int = -1,
    output_dtype: int = -1,
    vt: Tensor | None = None,
    cu_seqlens_vt_descale: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    vt_descale: Tensor | None = None,
    cu_seqlens_q_block_descale: Tensor | None = None,
    cu_seqlens_kv_block_descale: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """An `output_dtype` of 0 is bf16, 1 is fp16, and -1 is the operands'."""
    blocks = cu_seqlens_vt_descale, cu_seqlens_q_block_descale, cu_seqlens_kv_block_descale
    _refuse_fp8(quant_mode, vt, q_descale, k_descale, v_descale, vt_descale, *blocks)
    if output_dtype not in _OUTPUT_DTYPES:
        raise ValueError(f"output_dtype must be 0 for bf16, 1 for fp16, or -1, got {output_dtype}")
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, scaling_seqlen
    mask = num_contexts, num_targets, target_group_size, window_size_left, window_size_right
    out, rab = hstu_varlen_fwd_80(q, k, v, *lengths, *mask, alpha, rab, func)
    return out.to(_OUTPUT_DTYPES[output_dtype] or out.dtype), rab


def hstu_varlen_bwd_80(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scaling_seqlen: int = -1,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    num_contexts: Tensor | None = None,
    num_targets: Tensor | None = None,
    target_group_size: int = 1,
    window_size_left: int = -1,
    window_size_right: int = -1,
    alpha: float = 1.0,
    rab: Tensor | None = None,
    has_drab: bool = False,
    func: Tensor | None = None,
    deterministic: bool = False,
) -> Gradients:
    """It overwrites and returns any of `dq`, `dk` and `dv` that are given."""
    counts, window = (num_contexts, num_targets, target_group_size), (window_size_left, window_size_right)
    if not has_drab and all(x is None for x in (seqused_q, seqused_k, rab, func)):
        longest_q = check_length("max_seqlen_q", max_seqlen_q, 0)
        longest = max(check_length("max_seqlen_k", max_seqlen_k, 0), longest_q)
        options = mask_options(*counts, check_window(window, longest), None)
        options.update(scaling_seqlen=divisor_of(scaling_seqlen, longest_q, q), alpha=alpha)
        options.update(deterministic=deterministic, dq=dq, dk=dk, dv=dv)
        return *hstu_attention_backward(dout, q, k, v, cu_seqlens_q, cu_seqlens_k, **options), None

    # These options reach the backward only through autograd, which takes a second forward.
    refuse({"deterministic=True beside seqused_q, seqused_k, rab or func": deterministic})
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, scaling_seqlen
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    rab = None if rab is None else rab.detach().requires_grad_(has_drab)
    with torch.enable_grad():
        out = hstu_attn_varlen_func(q, k, v, *lengths, *counts, window, alpha, rab, has_drab, func=func)
    found = torch.autograd.grad(out, (q, k, v, rab) if has_drab and rab is not None else (q, k, v), dout)
    dq, dk, dv = map(_deliver, ("dq", "dk", "dv"), found, (dq, dk, dv))
    return dq, dk, dv, found[3] if has_drab else None


def hstu_varlen_bwd_90(
    dout: Tensor,
    dout_t: Tensor | None,
    q: Tensor,
    q_t: Tensor | None,
    k: Tensor,
    k_t: Tensor | None,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scaling_seqlen: int = -1,
    dq_: Tensor | None = None,
    dk_: Tensor | None = None,
    dv_: Tensor | None = None,
    num_contexts: Tensor | None = None,
    num_targets: Tensor | None = None,
    target_group_size: int = 1,
    window_size_left: int = -1,
    window_size_right: int = -1,
    alpha: float = 1.0,
    quant_mode: int = -1,
    rab: Tensor | None = None,
    has_drab: bool = False,
    func: Tensor | None = None,
    q_descale: Tensor | None = None,
    qt_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    kt_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    do_descale: Tensor | None = None,
    dot_descale: Tensor | None = None,
    cu_seqlens_qt_descale: Tensor | None = None,
    cu_seqlens_kt_descale: Tensor | None = None,
    cu_seqlens_q_block_descale: Tensor | None = None,
    cu_seqlens_kv_block_descale: Tensor | None = None,
    output_dtype: int = -1,
    deterministic: bool = False,
) -> Gradients:
    """As in FBGEMM, `output_dtype` would matter only with FP8 operands."""
    scales = q_descale, qt_descale, k_descale, kt_descale, v_descale, do_descale, dot_descale
    blocks = cu_seqlens_q_block_descale, cu_seqlens_kv_block_descale
    _refuse_fp8(quant_mode, dout_t, q_t, k_t, *scales, cu_seqlens_qt_descale, cu_seqlens_kt_descale, *blocks)
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, scaling_seqlen
    mask = num_contexts, num_targets, target_group_size, window_size_left, window_size_right
    return hstu_varlen_bwd_80(
        dout, q, k, v, *lengths, dq_, dk_, dv_, *mask, alpha, rab, has_drab, func, deterministic
    )


def hstu_varlen_bwd_100(
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    num_contexts: Tensor | None,
    num_targets: Tensor | None,
    target_group_size: int,
    window_size_left: int,
    window_size_right: int,
    alpha: float,
    rab: Tensor | None,
    has_drab: bool,
    func: Tensor | None,
    deterministic: bool,
) -> Gradients:
    """It is told no `scaling_seqlen`, and divides by `max_seqlen_q`."""
    lengths = cu_seqlens_q, cu_seqlens_k, None, None, max_seqlen_q, max_seqlen_k, -1
    mask = num_contexts, num_targets, target_group_size, window_size_left, window_size_right
    return hstu_varlen_bwd_80(
        do, q, k, v, *lengths, dq, dk, dv, *mask, alpha, rab, has_drab, func, deterministic
    )


def _refuse_fp8(quant_mode: int, *tensors: Tensor | None) -> None:
    asked = quant_mode != -1 or any(x is not None for x in tensors)
    refuse({"FP8 HSTU attention (quant_mode other than -1, a descale or a transposed operand)": asked})


def _deliver(name: str, gradient: Tensor, buffer: Tensor | None) -> Tensor:
    if buffer is None:
        return gradient
    check_shaped(name, buffer, ("T", "H", "D"), gradient.shape, gradient)
    return buffer.copy_(gradient)
