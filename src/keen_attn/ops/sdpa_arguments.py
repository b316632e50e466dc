"""PyTorch's rules for the arguments of `scaled_dot_product_attention`.

Where PyTorch raises `RuntimeError`, this library raises `TypeError` or `ValueError`. These errors are both,
so that code written for either catches them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from keen_attn.ops.arguments import FLOATS, broadcasts_to, check_flag, check_real


class OperandTypeError(TypeError, RuntimeError):
    pass


class OperandValueError(ValueError, RuntimeError):
    pass


def as_number(x: Any) -> Any:
    """PyTorch takes a bool, or a tensor without dimensions, for a float. The rest is left for validation."""
    if x is None or isinstance(x, (float, int, Proxy)):
        return float(x) if isinstance(x, bool) else x
    return float(x) if getattr(x, "ndim", None) == 0 and not getattr(x, "requires_grad", False) else x


def check_types(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
) -> None:
    """The checks that come before deciding who runs a call."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.ndim < 2:
            raise OperandValueError(f"{name} must have at least 2 dimensions, got shape {list(x.shape)}")
    if attn_mask is not None:
        if not isinstance(attn_mask, Tensor):
            raise TypeError(f"attn_mask must be a tensor or None, got {type(attn_mask).__name__}")
        if attn_mask.dtype != torch.bool and not attn_mask.dtype.is_floating_point:
            raise OperandTypeError(f"attn_mask must have a bool or floating dtype, got {attn_mask.dtype}")
    if not 0 <= check_real("dropout_p", dropout_p) <= 1:
        raise OperandValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")
    check_flag("is_causal", is_causal)
    check_flag("enable_gqa", enable_gqa)


def check_operands(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, enable_gqa: bool
) -> list[int]:
    """Check a call that this library runs. Return the output's dimensions before the last two."""
    dtype, device = query.dtype, query.device
    if dtype not in FLOATS:
        raise OperandTypeError(f"query must have dtype {' or '.join(map(str, FLOATS))}, got {dtype}")
    for name, operand in (("key", key), ("value", value)):
        if operand.dtype != dtype:
            raise OperandTypeError(f"{name} must have query's dtype {dtype}, got {operand.dtype}")
    for name, x in (("key", key), ("value", value), ("attn_mask", attn_mask)):
        if x is not None and x.device != device:
            raise OperandValueError(f"{name} must be on {device} with query, got {x.device}")

    *of_query, rows, head_dim = query.shape
    *of_key, keys, key_dim = key.shape
    *of_value, values, _ = value.shape
    if key_dim != head_dim:
        raise OperandValueError(f"key must have query's head size {head_dim}, got {key_dim}")
    if values != keys:
        raise OperandValueError(f"value must have a row for each of the {keys} keys, got {values}")
    if enable_gqa:
        if not (of_query and of_key and of_value):
            raise OperandValueError(
                "enable_gqa=True needs heads at dimension -3 of query, key and value, which have "
                f"{query.ndim}, {key.ndim} and {value.ndim} dimensions"
            )
        heads = of_query[-1]
        for name, own in (("key", of_key[-1]), ("value", of_value[-1])):
            if own != heads and (own == 0 or heads % own != 0):
                raise OperandValueError(
                    f"{name} must have a number of heads that divides query's {heads}, got {own}"
                )
        of_key, of_value = [*of_key[:-1], heads], [*of_value[:-1], heads]

    of_scores = _broadcast("key", key, of_key, of_query)
    if attn_mask is not None:
        scores = [*of_scores, rows, keys]
        if not broadcasts_to(attn_mask.shape, scores):
            raise OperandValueError(
                f"attn_mask must broadcast to the scores' shape {scores}, got {list(attn_mask.shape)}"
            )
    return _broadcast("value", value, of_value, of_scores)


def _broadcast(name: str, x: Tensor, own: Sequence[int], others: Sequence[int]) -> list[int]:
    sizes = [1] * (len(own) - len(others)) + list(others)
    for axis in range(-len(own), 0):
        if own[axis] != sizes[axis] and own[axis] != 1:
            if sizes[axis] != 1:
                raise OperandValueError(
                    f"{name} must have leading dimensions that broadcast with {list(others)}, got shape "
                    f"{list(x.shape)}" + ("; grouped heads need enable_gqa=True" if axis == -1 else "")
                )
            sizes[axis] = own[axis]
    return sizes
