"""`torch.nn.attention.flex_attention.flex_attention`. Its masks are still made by PyTorch's module."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from keen_attn.compat._shared import refuse
from keen_attn.ops.arguments import FLOATS, check_flag, check_tensor
from keen_attn.ops.scoring import ScoreMod
from keen_attn.ops.softmax import attention

__all__ = ["flex_attention"]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Softmax attention over `[B, H, S, D]` operands, with autograd. It needs no `torch.compile`.

    `key` and `value` may have a batch of 1. `kernel_options` tune PyTorch's own kernels, so any are accepted.

    Returns:
        The output. With `return_lse`, `(out, lse)`. With `return_aux`, `(out, AuxOutput)`.
    """
    check_flag("enable_gqa", enable_gqa)
    check_flag("return_lse", return_lse)
    _check_optional("block_mask", block_mask, BlockMask)
    _check_optional("kernel_options", kernel_options, Mapping)
    _check_optional("return_aux", return_aux, AuxRequest)
    if return_aux is not None:
        if return_lse:
            raise ValueError("return_lse must be False beside return_aux; use AuxRequest(lse=True)")
        refuse({"output of each row's highest score (return_aux.max_scores)": return_aux.max_scores})
        return_lse = bool(return_aux.lse)

    batch, heads, _, _ = check_tensor("query", query, ("B", "H", "Sq", "D"), FLOATS)
    key, value = _for_batch("key", key, batch), _for_batch("value", value, batch)
    if not enable_gqa and key.shape[1] != heads:
        raise ValueError(f"key must have query's {heads} heads unless enable_gqa=True, got {key.shape[1]}")
    result = attention(
        query, key, value, mask=block_mask, scale=scale, score_mod=score_mod, return_lse=return_lse
    )
    if return_aux is None:
        return result
    out, lse = result if return_lse else (result, None)
    return out, AuxOutput(lse=lse)


def _check_optional(name: str, x: object, kind: type) -> None:
    if x is not None and not isinstance(x, kind):
        raise TypeError(f"{name} must be of type {kind.__name__} or None, got {type(x).__name__}")


def _for_batch(name: str, x: Tensor, batch: int) -> Tensor:
    own = check_tensor(name, x, ("B or 1", "Hk", "Sk", "D"), FLOATS)[0]
    return x.expand(batch, -1, -1, -1) if own == 1 and batch != 1 else x
