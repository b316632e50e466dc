"""What the two FlashAttention adapters share: their options, and attention without a cache."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keen_attn.compat._shared import UNMASKED
from keen_attn.ops.arguments import FLOATS, check_flag, check_int, check_offset_pair, check_real, check_tensor
from keen_attn.ops.operands import Q_AXES
from keen_attn.ops.scoring import ScoreMod
from keen_attn.ops.sdpa_arguments import as_number
from keen_attn.ops.softmax import attention, attention_packed

PADDED_Q = ("B", "Sq", "H", "D")

Results = tuple[Tensor, Tensor | None]  # `out`, and an `lse` of `[B, H, Sq]` or `[H, Tq]` if it was asked for


class Scores(NamedTuple):
    """The arguments that shape a call's scores, as its caller gave them."""

    softmax_scale: Tensor | float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: Tensor | None = None
    attention_chunk: int = 0

    def window(self) -> tuple[int, int]:
        """Any negative side is unbounded. No key in a query's chunk is a whole chunk away."""
        try:
            left, right = (max(_integer(side), -1) for side in self.window_size)
        except (TypeError, ValueError) as error:
            raise TypeError(f"window_size must be a pair of ints, got {self.window_size!r}") from error
        if (chunk := check_int("attention_chunk", self.attention_chunk, 0)) > 0:
            left, right = (side if 0 <= side < chunk else chunk - 1 for side in (left, right))
        return left, right

    def needs_shifts(self) -> bool:
        return self.alibi_slopes is not None or self.attention_chunk != 0

    def keywords(self, q: Tensor, batch: int, shifts: Tensor | int) -> dict[str, Any]:
        """For an operator. Query `i` of sequence `b` stands at key `i + shifts[b]`."""
        window, scale, factor = self.window(), self.softmax_scale, None
        if isinstance(scale, Tensor) and scale.numel() == 1 and scale.device == q.device:
            factor, scale = scale.detach().reshape(1).to(torch.promote_types(q.dtype, torch.float32)), 1
        cap = softcap if (softcap := check_real("softcap", number(self.softcap))) > 0 else None
        modifies = factor is not None or self.needs_shifts()
        return {
            "causal": flag("causal", self.causal),
            "window": None if window == UNMASKED else window,
            "scale": None if scale is None else check_real("softmax_scale", number(scale)),
            "softcap": cap if factor is None else None,
            "score_mod": self._score_mod(q, batch, shifts, factor, cap) if modifies else None,
        }

    def _score_mod(
        self, q: Tensor, batch: int, shifts: Tensor | int, factor: Tensor | None, cap: float | None
    ) -> ScoreMod:
        """A scale that stays on the device is a `factor` here, and the cap has to follow it."""
        slopes = None if self.alibi_slopes is None else _check_slopes(self.alibi_slopes, q, batch)
        chunk, shifts = self.attention_chunk, shifts.int() if isinstance(shifts, Tensor) else shifts

        def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            if factor is not None:
                score = score * factor[0] if cap is None else cap * torch.tanh(score * factor[0] / cap)
            position = i + (shifts[b] if isinstance(shifts, Tensor) else shifts)
            if slopes is not None:
                score = score - slopes[b, h] * (position - j).abs()
            return torch.where(position // chunk == j // chunk, score, -math.inf) if chunk else score

        return score_mod


def number(x: Any) -> Any:
    """The original also takes a bool, or a tensor of one element. One on a GPU is left for validation."""
    if type(x) is float or type(x) is int:
        return x
    if isinstance(x, Tensor):
        return float(x.detach()) if x.is_cpu and x.numel() == 1 else x
    return as_number(x)


def flag(name: str, x: Any) -> bool:
    """The original also takes None or a number."""
    if x is not True and x is not False and (x is None or isinstance(number(x), (int, float))):
        x = True if x else False  # noqa: SIM210, since the compiler keeps `bool(x)` symbolic
    check_flag(name, x)
    return x


def _integer(x: Any) -> Any:
    """The original also takes the elements of a tensor."""
    return x if isinstance(x, (int, torch.SymInt)) else operator.index(x)


def _check_slopes(slopes: Tensor, q: Tensor, batch: int) -> Tensor:
    heads, is_shared = q.shape[-2], isinstance(slopes, Tensor) and slopes.ndim == 1
    shape = check_tensor("alibi_slopes", slopes, ("H",) if is_shared else ("B", "H"), FLOATS, q.device)
    if shape != ((heads,) if is_shared else (batch, heads)):
        raise ValueError(
            f"alibi_slopes must have shape [H] or [B, H] = [{batch}, {heads}], got {list(shape)}"
        )
    return slopes.detach().expand(batch, heads)  # the original gives them no gradient


def padded(
    q: Tensor, k: Tensor, v: Tensor, scores: Scores, dropout_p: float, deterministic: bool, return_lse: bool
) -> Results:
    batch, rows, _, _ = check_tensor("q", q, PADDED_Q, FLOATS)
    keys = check_tensor("k", k, ("B", "Sk", "Hk", "D"), FLOATS)[1]
    if check_tensor("v", v, ("B", "Sk", "Hk", "Dv"), FLOATS)[:3] != k.shape[:3]:
        raise ValueError(
            f"v must have shape [B, Sk, Hk, Dv] with k's first three sizes {list(k.shape[:3])}, "
            f"got {list(v.shape)}"
        )
    results = attention(
        *(x.transpose(1, 2) for x in (q, k, v)),
        **scores.keywords(q, batch, keys - rows),
        dropout_p=number(dropout_p or 0),
        deterministic=flag("deterministic", deterministic),
        return_lse=return_lse,
    )
    out, lse = results if return_lse else (results, None)
    return out.transpose(1, 2).contiguous(), lse


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    scores: Scores,
    dropout_p: float,
    deterministic: bool,
    return_lse: bool,
) -> Results:
    check_tensor("q", q, Q_AXES, FLOATS)
    batch, cu_k = check_offset_pair(cu_q, cu_k, q.device)
    shifts = (cu_k - cu_q).diff() if scores.needs_shifts() and cu_k is not cu_q else 0
    keywords = scores.keywords(q, batch, shifts)
    keywords |= {"deterministic": flag("deterministic", deterministic), "return_lse": return_lse}
    results = attention_packed(q, k, v, cu_q, cu_k, dropout_p=number(dropout_p or 0), **keywords)
    return (results[0], results[1].T.contiguous()) if return_lse else (results, None)
