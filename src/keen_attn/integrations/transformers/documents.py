"""Packed documents in the releases of transformers that mask DSA layers with running counts.

Their layers cannot tell whether the caller gave a mask, and some see only a part of the positions, or none.
So the model that holds them looks at its own arguments, and hands its layers the `Marks`.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.import_utils import is_tracing

from keen_attn.integrations.transformers.packing import beginnings, may_be_packed, require, splits_at_any_step
from keen_attn.ops.arguments import check_offset_pair
from keen_attn.ops.metadata import check_rising, checks_requested
from keen_attn.ops.modes import needs_operator


class Marks:
    """What tells a call's documents apart. It goes down to the layers as a keyword."""

    def __init__(self, positions: Tensor | None, masked: bool) -> None:
        if positions is not None and positions.ndim == 3 and positions.shape[0] == 4:
            positions = positions[0]  # the text's own, which come before the three axes of images
        self.positions, self.masked = positions, masked
        self.cuts: list[list[int]] | None = None  # where each row's later documents begin, once that is read

    def begins(self, real: Tensor, cached: bool) -> Tensor | None:
        """`[B, S]`: where the positions begin a document after the first."""
        if (positions := self.positions) is None:
            return None
        if not may_be_packed(positions[0] if positions.ndim == 3 else positions, *real.shape):
            return None
        any_step = splits_at_any_step(self.masked, cached)
        return beginnings(positions.to(real.device), real, any_step).expand_as(real)


def holders(module: nn.Module, layers: Collection[nn.Module]) -> list[Any]:
    """The innermost transformers models that hold any of the layers."""
    inner = [model for child in module.children() for model in holders(child, layers)]
    if not inner and isinstance(module, PreTrainedModel) and any(part in layers for part in module.modules()):
        return [module]
    return inner


def mark(model: Any) -> None:
    """From now on the model checks its offsets, and gives its layers `document_marks`."""
    if not hasattr(model, "_marks_documents"):
        model._marks_documents, stock = True, model.forward
        forward = functools.partial(_forward, stock, tuple(inspect.signature(stock).parameters))
        model.forward = functools.update_wrapper(forward, stock, updated=())


def _forward(stock: Callable[..., Any], names: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
    given = {**{names[i]: x for i, x in enumerate(args)}, **kwargs}
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    mask, cu_q = given.get("attention_mask"), given.get("cu_seq_lens_q")
    if cu_q is not None and tokens is not None:
        _check_offsets(cu_q, given.get("cu_seq_lens_k"), mask, tokens.shape[1])
    return stock(*args, **kwargs, document_marks=Marks(given.get("position_ids"), mask is not None))


def _check_offsets(cu_q: Tensor, cu_k: Tensor | None, mask: object, queries: int) -> None:
    """The model makes its counts of `cu_q` alone, and trusts it to cover every token."""
    _, cu_k = check_offset_pair(cu_q, cu_k, cu_q.device)
    verify: Callable[[Tensor, str], None] = torch._assert_async
    if not needs_operator(cu_q, cu_k) and (cu_q.is_cpu or checks_requested(cu_q)):
        check_rising("cu_seq_lens_q", cu_q, queries, "tokens")
        verify = require
    covers = (cu_q[0] == 0) & (cu_q[-1] == queries) & (cu_q.diff() >= 0).all()
    verify(covers, "cu_seq_lens_q must run from 0 to the number of tokens in a DSA model, and never fall")
    if cu_k is not cu_q:
        verify((cu_k == cu_q).all(), "cu_seq_lens_k must equal cu_seq_lens_q in a DSA model")
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] == queries:
        real = mask.to(cu_q.device, torch.bool)
        verify(
            ~(real[:, 1:] & ~real[:, :-1] & ~_openings(cu_q, queries)[1:]).any(),
            "beside cu_seq_lens_q, a DSA model takes padding only at the end of a document",
        )


def _openings(offsets: Tensor, queries: int) -> Tensor:
    """`[S]`: True at the first token of each document."""
    tokens, offsets = torch.arange(queries, device=offsets.device), offsets.long().contiguous()
    return torch.searchsorted(offsets, tokens) != torch.searchsorted(offsets, tokens, right=True)


def dense_forward(layer: Any, /, *args: Any, document_marks: Marks | None = None, **kwargs: Any) -> Any:
    """For a layer whose mask holds the documents already."""
    return type(layer).forward(layer, *args, **kwargs)


def linear_forward(
    layer: Any,
    /,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    document_marks: Marks | None = None,
    **others: Any,
) -> Tensor:
    """A layer of linear attention carries a state along each row, so it runs once for each document."""
    stock, x, cuts = functools.partial(type(layer).forward, layer), hidden_states, None
    # After earlier tokens, the layers that pool their keys refuse a second document.
    if document_marks is not None and (cache is None or cache.get_recurrent_state(layer.layer_idx) is None):
        cuts = _cuts(document_marks, x, attention_mask, cache is not None, others.get("cu_seq_lens_q"))
    if cuts is None or not any(cuts):
        return stock(x, cache=cache, attention_mask=attention_mask, **others)
    if cache is not None:  # a later call continues all that the cache holds
        stock(x, cache=cache, attention_mask=attention_mask)
    if attention_mask is not None:
        x = x * attention_mask[..., None].to(x.dtype)
    rows = zip(x.split(1), cuts, strict=True)
    return torch.cat([torch.cat([stock(part) for part in row.tensor_split(at, 1)], 1) for row, at in rows])


def _cuts(
    marks: Marks, x: Tensor, mask: Tensor | None, cached: bool, cu_q: Tensor | None
) -> list[list[int]] | None:
    """Outside a graph, the first layer to ask waits for the GPU."""
    if marks.cuts is not None or x.shape[1] == 1:
        return marks.cuts
    real = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
    begins = marks.begins(real, cached)
    if cu_q is not None:
        later = F.pad(_openings(cu_q.to(x.device), x.shape[1])[1:], (1, 0)).expand_as(real)
        begins = later if begins is None else begins | later
    if begins is not None and (is_tracing(begins) or begins.is_meta):
        require(
            ~begins.any(), "linear attention takes packed documents only outside a compiled or captured graph"
        )
    elif begins is not None:
        marks.cuts = [row.nonzero()[:, 0].tolist() for row in begins.cpu()]
    return marks.cuts
