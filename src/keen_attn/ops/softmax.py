"""Softmax attention: the public functions and their validation."""

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from keen_attn.errors import UnsupportedError
from keen_attn.masks import FlatMask, Intervals, Targets
from keen_attn.ops import repeats
from keen_attn.ops import softmax_dispatch as dispatch
from keen_attn.ops.arguments import check_flag, check_offset_pair, check_real
from keen_attn.ops.backends import Backend, check_backend
from keen_attn.ops.block_mask import blocks_of, is_block_mask
from keen_attn.ops.dropout import check_dropout, draw_seed, rescaled
from keen_attn.ops.flat_mask import NO_MASK, Window, flatten_mask, flatten_padded_mask
from keen_attn.ops.merge import with_sink
from keen_attn.ops.modes import any_autocast, autocast
from keen_attn.ops.operands import check_padded_qkv, check_qkv
from keen_attn.ops.repeats import repeatable
from keen_attn.ops.scored_dispatch import must_repeat, to_learn
from keen_attn.ops.scoring import ScoreMod, anchored_bits, check_floats, compose
from keen_attn.ops.sharded import is_sharded
from keen_attn.options import Scoring, SoftmaxOptions

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Precision = Literal["high", "highest"]


@repeatable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    mask: "Tensor | Intervals | Targets | BlockMask | None" = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    sink: Tensor | None = None,
    dropout_p: float = 0,
    return_lse: bool = False,
    precision: Precision = "high",
    deterministic: bool = False,
    backend: Backend = "auto",
) -> Any:
    """`softmax(scale * q k^T) v` over the keys that each query sees, with autograd.

    A scaled score meets the soft cap, the bias, `score_mod` and the mask, in that order.

    Args:
        q: `[B, H, Sq, D]`.
        k: `[B, Hk, Sk, D]`, where `Hk` divides `H`.
        v: `[B, Hk, Sk, Dv]`.
        causal: query `i` stands at key position `p = i + Sk - Sq`, and sees keys up to `p`.
        window: `(left, right)` keeps keys `p - left` to `p + right`. `None` or -1 is unbounded.
        mask: a bool tensor that broadcasts to `[B, H, Sq, Sk]`, True where a key is seen, `Intervals`, or
            FlexAttention's `BlockMask`. `causal` and `window` restrict these further. `Targets` goes alone.
        scale: multiplies the scores, and may have any sign. Defaults to `D ** -0.5`.
        softcap: replaces each scaled score by `softcap * tanh(score / softcap)`.
        bias: is added to the scores. It has any float dtype, broadcasts to `[B, H, Sq, Sk]`, and gets a
            gradient if it requires one. -inf hides a key.
        score_mod: FlexAttention's `fn(score, b, h, q_idx, kv_idx)`, which returns the new score. It may use
            pointwise operations and index up to 8 captured tensors, which get gradients if they require them.
            An index outside a tensor reads its last element. 16-bit floats are computed in fp32.
        sink: `[H]`, of any float dtype: one more logit in each row, with a value of zero, and a gradient.
        dropout_p: the share of weights to drop, rounded to a multiple of `2 ** -16`. The mask follows from
            PyTorch's generator and the position alone.
        return_lse: also return each row's log-sum-exp.
        precision: of the gradients. The torch backend always gives `"highest"`.
        deterministic: give the same bits of gradient on each run. No kernel does so for a bias or a captured
            tensor that needs a gradient.
        backend: `"cute"` for a GPU kernel, `"torch"` for plain PyTorch, `"auto"` for a kernel if one exists.

    Returns:
        `[B, H, Sq, Dv]`, with `q`'s dtype and order of dimensions in memory. A row that sees no key is zero.
        With `return_lse`, `(out, lse)`. `lse` is fp32 `[B, H, Sq]` and carries a gradient. It is a natural
        logarithm that counts neither the sink nor dropout, and is -inf for a row that sees no key.
    """
    if any_autocast():
        q, k, v = autocast(q), autocast(k), autocast(v)
    check_padded_qkv(q, k, v)
    block_mask, mask = (mask, None) if is_block_mask(mask) else (None, mask)
    flat, allowed = flatten_padded_mask(causal, window, mask, q, k)
    options = check_options(scale, precision, deterministic, backend, flat, allowed)
    return _attend(
        q, k, v, options, deterministic, softcap, bias, score_mod, sink, dropout_p, return_lse, block_mask
    )


@repeatable
def attention_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    mask: Intervals | Targets | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    sink: Tensor | None = None,
    dropout_p: float = 0,
    return_lse: bool = False,
    precision: Precision = "high",
    deterministic: bool = False,
    backend: Backend = "auto",
) -> Any:
    """`attention` over packed sequences. It takes no boolean mask and no `BlockMask`.

    Args:
        q: `[Tq, H, D]`.
        k: `[Tk, Hk, D]`, where `Hk` divides `H`.
        v: `[Tk, Hk, Dv]`.
        cu_seqlens_q: `[B + 1]` offsets; sequence `b` owns rows `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`.
            Rows outside every sequence get zeros.
        cu_seqlens_k: the same for `k` and `v`. Defaults to `cu_seqlens_q`.
        bias: broadcasts to `[B, H, Sq, Sk]`, where `Sq` and `Sk` are at least the longest lengths. Its
            positions, and those of `score_mod`, count from each sequence's start.

    Returns:
        `[Tq, H, Dv]`, of `q`'s dtype. With `return_lse`, also an `lse` of `[Tq, H]`.
    """
    if any_autocast():
        q, k, v = autocast(q), autocast(k), autocast(v)
    check_qkv(q, k, v)
    batch, cu_seqlens_k = check_offset_pair(cu_seqlens_q, cu_seqlens_k, q.device)
    flat = flatten_mask(causal, window, mask, q, batch)
    options = check_options(scale, precision, deterministic, backend, flat, None, cu_seqlens_q, cu_seqlens_k)
    return _attend(q, k, v, options, deterministic, softcap, bias, score_mod, sink, dropout_p, return_lse)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: SoftmaxOptions,
    deterministic: bool,
    softcap: float | None,
    bias: Tensor | None,
    score_mod: ScoreMod | None,
    sink: Tensor | None,
    dropout_p: float,
    return_lse: bool,
    block_mask: Any = None,
) -> Any:
    """Check the arguments that make a `Scoring`, and call the operator that suits them."""
    # The default is an int, since a float would turn symbolic, and checkpointed layers cannot share one.
    rate = 0 if type(dropout_p) is int and dropout_p == 0 else check_dropout(dropout_p)
    if softcap is None and bias is None and score_mod is None and block_mask is None:
        if sink is None and rate == 0 and return_lse is False:
            return dispatch.attention(q, k, v, options)

    check_flag("return_lse", return_lse)
    if sink is not None:
        check_floats("sink", sink, q)
        if sink.ndim != 1 or sink.shape[0] != q.shape[1]:
            raise ValueError(f"sink must have shape [H] = [{q.shape[1]}], got {list(sink.shape)}")
    if rate != 0 and is_sharded(q):
        raise UnsupportedError("dropout_p takes no DTensors, since ranks would not agree on one mask")
    blocks, size = (None, [0, 0]) if block_mask is None else blocks_of(block_mask, q, k)
    batch = q.shape[0] if options.cu_seqlens_q is None else options.cu_seqlens_q.shape[0] - 1
    mask_mod = None if block_mask is None else block_mask.mask_mod
    tables, (expression, integers, reals, _, _, longest) = compose(
        q, k, batch, softcap, bias, score_mod, mask_mod
    )
    scoring, learning = Scoring(expression, integers, reals, rate, size, longest), to_learn(tables)
    if learning & ~anchored_bits(expression):
        options = SoftmaxOptions(*options[:5], True, options.backend)
    requests = dispatch.Requests(
        return_lse, deterministic, learning, must_repeat(deterministic, learning != 0)
    )

    # Kernels take a sink or give an `lse`, but not both.
    own, later = (None, sink) if return_lse else (sink, None)
    if later is not None:
        repeats.decline()
    seed, finish = None if rate == 0 else draw_seed(q), partial(_finish, later, rate, return_lse)
    return dispatch.scored(q, k, v, own, seed, blocks, tables, options, scoring, requests, finish=finish)


def _finish(sink: Tensor | None, rate: int, return_lse: bool, results: tuple[Tensor, Tensor]) -> Any:
    out, lse = results
    out = rescaled(out, rate) if sink is None else rescaled(with_sink(out, lse, sink), rate).to(out.dtype)
    return (out, lse.float()) if return_lse else out


def check_options(
    scale: float | None,
    precision: Precision,
    deterministic: bool,
    backend: Backend,
    mask: FlatMask = NO_MASK,
    allowed: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> SoftmaxOptions:
    """Check the options that are no tensors and no masks."""
    if precision not in ("high", "highest"):
        raise ValueError(f"precision must be 'high' or 'highest', got {precision!r}")
    check_flag("deterministic", deterministic)
    check_backend(backend)
    if scale is not None:
        scale = float(check_real("scale", scale))
    centered = deterministic or precision == "highest"
    return SoftmaxOptions(cu_seqlens_q, cu_seqlens_k, allowed, mask, scale, centered, backend)
