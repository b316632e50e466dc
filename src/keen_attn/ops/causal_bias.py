"""PyTorch's `CausalBias`: a tensor that stands for a causal mask, and whose memory holds nothing.

It acts only in the function that `torch.nn.functional` holds at the time. Any other reads it as a bias.
"""

import functools
import sys
from typing import Any

import torch.nn.functional as F
from torch import Tensor

# `torch.nn.functional` holds this same function, unless a program has put one there that calls ours.
from torch._C._nn import scaled_dot_product_attention as _stock

from keen_attn.ops.sdpa_arguments import OperandValueError


def is_causal_bias(mask: object) -> bool:
    if mask is None or type(mask) is Tensor:
        return False
    module = sys.modules.get("torch.nn.attention.bias")  # importing it would take a second
    return module is not None and isinstance(mask, module.CausalBias)


def aligns_last(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> bool:
    """Whether the bias lines the last query up with the last key. If not, it is `is_causal=True`."""
    if is_causal:
        raise OperandValueError("attn_mask must be None when is_causal=True")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return False
    if bias.seq_len_q != query.shape[-2] or bias.seq_len_kv != key.shape[-2]:
        raise OperandValueError(
            f"attn_mask must be causal_lower_right({query.shape[-2]}, {key.shape[-2]}) for these operands, "
            f"got causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv})"
        )
    return True


def pytorch_attention(*arguments: Any) -> Tensor:
    """PyTorch's own SDPA, whatever stands in its place. It takes all eight arguments, by position."""
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = arguments
    if is_causal_bias(mask):
        return mask.__torch_function__(F.scaled_dot_product_attention, (type(mask),), arguments)
    return _stock(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


@functools.cache
def recognise_stock_function() -> None:
    """Make the bias act in PyTorch's own function while another stands in its place.

    A name imported earlier still calls that function. With nothing in its place, this changes nothing.
    """
    from torch.nn.attention.bias import CausalBias

    handle = vars(CausalBias)["__torch_function__"].__func__

    def __torch_function__(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return handle(cls, F.scaled_dot_product_attention if func is _stock else func, types, args, kwargs)

    CausalBias.__torch_function__ = classmethod(__torch_function__)  # type: ignore[assignment, method-assign]
