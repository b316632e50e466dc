"""Following PyTorch's `context_parallel`, in whose block SDPA's operands hold only this rank's tokens.

PyTorch wraps whatever `torch.nn.functional` holds on entry, and has no public way to ask about the block. So
this reads its private state, which also serves callers that the wrapper never sees.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from keen_attn.errors import UnsupportedError
from keen_attn.masks import Intervals
from keen_attn.ops import softmax
from keen_attn.ops.backends import Backend
from keen_attn.ops.dropout import draw_seed
from keen_attn.ops.metadata import checks_requested
from keen_attn.ops.modes import any_autocast, autocast
from keen_attn.ops.operands import check_padded_qkv
from keen_attn.ops.sdpa_arguments import as_number, check_operands
from keen_attn.ops.sharded import is_sharded

_MODULE = "torch.distributed.tensor.experimental._context_parallel._attention"


def active() -> bool:
    module = sys.modules.get(_MODULE)  # importing it would take a second
    return (
        module is not None
        and len(module.DTensor._op_dispatcher._custom_op_handlers) != len(module.existing_custom_ops)
        and module._dispatch_mode is module._DispatchMode.MONKEY_PATCH
        and len(module._replaced_functions) > 0
    )


def _latest_wrapping() -> list[Any]:
    """The mesh of the latest block, and its functions for SDPA's inputs and outputs."""
    held = inspect.getclosurevars(next(reversed(sys.modules[_MODULE]._replaced_functions))).nonlocals
    return [held[name] for name in ("device_mesh", "input_fn", "output_fn")]


def rewrap() -> None:
    """Wrap or unwrap what is back in `torch.nn.functional`, if a block began or ended in its absence."""
    if module := sys.modules.get(_MODULE):
        module._restore_function(F.scaled_dot_product_attention, F)
        if active():
            module._distribute_function(F.scaled_dot_product_attention, F, *_latest_wrapping())


class Shards(NamedTuple):
    """How the block in force has dealt out a sequence."""

    group: Any
    order: Tensor | None  # where each token is among all ranks' shards, if PyTorch balances the load

    @staticmethod
    @torch._disable_dynamo
    def of(length: int, like: Tensor) -> "Shards":
        """For shards of `length` tokens."""
        group = _latest_wrapping()[0].get_group()
        ranks = group.size()
        balancer = sys.modules[_MODULE]._create_default_load_balancer(length * ranks, ranks, like.device)
        return Shards(group, None if balancer is None else balancer._generate_indices(restore=True)[0])

    def gather(self, x: Tensor, axis: int = 1) -> Tensor:
        """Every rank's tokens, which lie along `axis`, in the sequence's order."""
        from keen_attn.ops.sequence_parallel import gather_keys

        whole = gather_keys(x.movedim(axis, 0), self.group)
        return (whole if self.order is None else whole.index_select(0, self.order)).movedim(0, axis)

    def trades(self, heads: int) -> bool:
        """Whether each rank gets all tokens of some heads, or else keeps its queries and gathers keys."""
        return heads % self.group.size() == 0

    def own_heads(self, x: Tensor) -> Tensor:
        """The part of `[H]` for the heads that `attend` gives this rank."""
        count = x.shape[0] // self.group.size()
        return x.narrow(0, self.group.rank() * count, count) if self.trades(x.shape[0]) else x

    def positions(self, length: int, device: torch.device) -> Tensor:
        """Where this rank's `length` tokens stand in the sequence."""
        first = self.group.rank() * length
        if self.order is None:
            return torch.arange(first, first + length, device=device)
        return self.order.argsort()[first : first + length]

    def attend(self, operator: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, drops: bool) -> Tensor:
        """This rank's rows of `operator` over whole sequences. Operands are `[B, H, S, D]`.

        Unless the block `trades` these heads, the operator gets only the queries at this rank's `positions`.

        Each rank counts its heads or queries from 0, and ranks are often seeded alike. So if the operator
        `drops` weights, each rank draws a seed for every rank, and the operator gets its own.
        """
        if self.order is not None and k.shape[2] != q.shape[2]:
            raise UnsupportedError(
                "context_parallel with load balancing needs as many keys as queries, "
                f"got {k.shape[2]} keys and {q.shape[2]} queries"
            )
        rank, ranks = (self.group.rank(), self.group.size()) if drops else (0, 1)
        for _ in range(rank):
            draw_seed(q)
        if self.trades(q.shape[1]):
            out = self._trade(operator, q, k, v)
        else:
            out = operator(q, self.gather(k, 2), self.gather(v, 2))
        for _ in range(rank + 1, ranks):
            draw_seed(q)
        return out

    def _trade(self, operator: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from keen_attn.ops.sequence_parallel import sequence_parallel

        if (order := self.order) is None:
            return sequence_parallel(operator, q, k, v, group=self.group)

        def in_order(*operands: Tensor) -> Tensor:
            return operator(*(x.index_select(2, order) for x in operands)).index_select(2, order.argsort())

        return sequence_parallel(in_order, q, k, v, group=self.group)


@torch._disable_dynamo
def attention(
    sdpa: Callable[..., Tensor],
    precision: softmax.Precision,
    backend: Backend,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """`sdpa` of PyTorch's eight arguments, over the tokens of all ranks."""
    scale = as_number(scale)
    query, key, value = (x.to_local() if is_sharded(x) else x for x in (query, key, value))
    if query.ndim != 4:
        raise ValueError(f"context_parallel needs a query of shape [B, H, S, D], got {list(query.shape)}")
    shards = Shards.of(query.shape[2], query)
    masked = [attn_mask is not None] * shards.group.size()
    if query.is_cpu or checks_requested(query):  # transformers may give one rank a mask and another none
        dist.all_gather_object(masked, masked[0], shards.group)
    if any(masked):
        raise UnsupportedError(
            "attn_mask must be None on every rank inside context_parallel, since it covers one shard only. "
            'For a transformers model, use attn_implementation="keen"'
        )
    if shards.order is not None and not is_causal:
        raise UnsupportedError("context_parallel with load balancing needs is_causal=True, as in PyTorch")
    if shards.trades(query.shape[1]):
        options = None, dropout_p, is_causal, scale, enable_gqa
        return shards.attend(lambda *qkv: sdpa(*qkv, *options), query, key, value, dropout_p != 0)

    if any_autocast():  # before they travel
        query, key, value = autocast(query), autocast(key), autocast(value)
    check_operands(query, key, value, None, enable_gqa)
    check_padded_qkv(query, key, value)
    ends = shards.positions(query.shape[2], query.device) + 1
    mask = Intervals(F.pad(ends[None, :, None, None], (1, 0))) if is_causal else None
    own = partial(
        softmax.attention, mask=mask, scale=scale, dropout_p=dropout_p, precision=precision, backend=backend
    )
    return shards.attend(own, query, key, value, dropout_p != 0)
