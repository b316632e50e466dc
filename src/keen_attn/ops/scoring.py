"""From a call's soft cap, bias, `score_mod` and `mask_mod` to one expression and its tables."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keen_attn.errors import UnsupportedError
from keen_attn.expressions import COORDINATES, parse
from keen_attn.kernels.specs.scoring import anchored_slots, bends
from keen_attn.ops import repeats
from keen_attn.ops.arguments import broadcasts_to, check_real
from keen_attn.ops.modes import constant_to_dynamo
from keen_attn.ops.sharded import is_sharded
from keen_attn.ops.tracing.graph import Graph, Term, is_number
from keen_attn.ops.tracing.lowering import lower
from keen_attn.ops.tracing.standins import trace
from keen_attn.options import Scoring, Tables

# Takes `(score, b, h, q_idx, kv_idx)` and returns the new score.
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

_MODEST_CAP = 128.0  # above this, the error of `soft_cap` would show in an LSE
_GROWING = "mul", "pow", "bitwise_left_shift"


def check_floats(name: str, x: Any, q: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if not x.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}")
    if x.device != q.device:
        raise ValueError(f"{name} must be on {q.device} with the other inputs, got {x.device}")


def compose(
    q: Tensor,
    k: Tensor,
    batch: int,
    softcap: float | None,
    bias: Tensor | None,
    score_mod: ScoreMod | None,
    mask_mod: Any = None,
) -> tuple[Tables, Scoring]:
    """Validate those arguments of a call on `batch` sequences, padded or packed."""
    graph, kind, longest = Graph(q.device), "float64" if q.dtype == torch.float64 else "float32", [-1, -1]
    score = given = graph.node("score", kind)
    place = [graph.node(name, "int32") for name in COORDINATES]
    if softcap is not None:
        score = _capped(graph, score, _check_softcap(softcap))
    if bias is not None:
        longest = _check_bias(bias, q, k, batch)
        # A constant index tells a kernel that the bias does not vary along that dimension.
        indices = [0 if size == 1 else place[axis - bias.ndim] for axis, size in enumerate(bias.shape)]
        added = graph.load(bias, indices)
        if _is_dense(bias):
            added = graph.node("bias", added.kind, [added])
        score = graph.node("add", kind, [score, graph.cast(added, kind)])
    if score_mod is not None:
        score = graph.cast(_result("score_mod", graph, score_mod, [score, *place]), kind)
        if bias is not None and _bends(graph.finish([graph.node("modified", kind, [score])]).expression):
            # A function such as tanh would bring back the keys that an additive mask hides.
            is_hidden = lower(graph, "le", [added, torch.finfo(bias.dtype).min], {})
            score = lower(graph, "masked_fill", [score, is_hidden, -math.inf], {})
    results = [] if score.place == given.place else [graph.node("modified", kind, [score])]
    if mask_mod is not None:
        seen = _seen(graph, mask_mod, place)
        if _may_overflow(graph.finish([seen]).expression):  # `create_block_mask` gave it int64 indices
            seen = _seen(graph, mask_mod, [graph.cast(x, "int64") for x in place])
        results.append(seen)

    expression, tables, integers, reals, coordinates = graph.finish(results)
    if is_sharded(q):
        _check_whole(q, coordinates)
    tables = [_readable(x, q.device) for x in tables]
    return Tables(*tables), Scoring(expression, integers, reals, 0, [0, 0], longest)


def _seen(graph: Graph, mask_mod: Any, place: list[Term]) -> Term:
    seen = graph.term(_result("mask.mask_mod", graph, mask_mod, place))
    if seen.kind != "bool":
        raise TypeError(f"mask.mask_mod must return a bool, got torch.{seen.kind}")
    return graph.node("seen", "bool", [seen])


@constant_to_dynamo
def anchored_bits(text: str) -> int:
    """Those of the tables that the anchored backward can learn."""
    return sum(1 << slot for slot in anchored_slots(text))


@constant_to_dynamo
def _bends(text: str) -> bool:
    return bends(text)


@constant_to_dynamo
def _may_overflow(text: str) -> bool:
    return any(x.dtype == "int32" and x.operation in _GROWING for x in parse(text).nodes)


def _result(name: str, graph: Graph, function: Any, arguments: list[Term]) -> Any:
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    repeats.decline()  # it may capture other tensors or numbers next time
    result = trace(graph, function, arguments)
    if not isinstance(result, (Term, Tensor)) and not is_number(result):
        raise TypeError(f"{name} must return one number, got {result!r}")
    return result


def _capped(graph: Graph, score: Term, softcap: float) -> Term:
    kind, cap = score.kind, graph.cast(softcap, score.kind)
    if softcap <= _MODEST_CAP:
        return graph.node("soft_cap", kind, [score, cap])
    return graph.node("mul", kind, [graph.node("tanh", kind, [graph.node("div", kind, [score, cap])]), cap])


def _check_softcap(softcap: float) -> float:
    softcap = float(check_real("softcap", softcap, True))
    if not 2.0**-20 <= softcap <= 2.0**60:  # so that its ratio to a scale fits in fp32
        raise ValueError(f"softcap must be from 2 ** -20 to 2 ** 60, got {softcap}")
    return softcap


def _check_bias(bias: Tensor, q: Tensor, k: Tensor, batch: int) -> list[int]:
    """Return `Scoring.longest`."""
    check_floats("bias", bias, q)
    if q.ndim == 4:
        full = *q.shape[:3], k.shape[2]
        if not broadcasts_to(bias.shape, full):
            raise ValueError(f"bias must broadcast to [B, H, Sq, Sk] = {list(full)}, got {list(bias.shape)}")
        return [-1, -1]
    if not broadcasts_to(bias.shape[:-2], (batch, q.shape[1])):
        raise ValueError(
            f"bias must broadcast to [B, H, Sq, Sk] with B = {batch} and H = {q.shape[1]}, "
            f"got {list(bias.shape)}"
        )
    return [-1 if size == 1 else size for size in (1, 1, *bias.shape)[-2:]]


def _is_dense(bias: Tensor) -> bool:
    """Whether it has an element of its own for each query and key, so that a copy would be no larger."""
    if bias.ndim < 2 or bias.layout != torch.strided or bias.shape[-2] <= 1 or bias.shape[-1] <= 1:
        return False
    down, across = bias.stride(-2), bias.stride(-1)
    return down > 0 and across > 0 and down + across > 2


def _readable(table: Tensor, device: torch.device) -> Tensor:
    if table.layout != torch.strided or table.is_nested:
        raise TypeError("bias and captured tensors must be dense, got a sparse or nested one")
    if table.device != device:
        if table.ndim > 0 or not table.is_cpu:
            raise ValueError(
                f"a captured tensor must be on {device} with the other inputs, got {table.device}"
            )
        return table.to(device)  # as in PyTorch's own operations
    # An empty call has empty tables. No index is inside one, so it reads as zero.
    return table if table.numel() > 0 else table.new_zeros([1] * table.ndim) + table.sum(dtype=table.dtype)


def _check_whole(q: Any, coordinates: list[str]) -> None:
    """A rank counts its own sequences and heads from 0."""
    axes = ("batch", "head") if q.ndim == 4 else (None, "head")
    for placement in q.placements:
        if placement.is_shard() and placement.dim < 2 and axes[placement.dim] in coordinates:
            raise UnsupportedError(
                f"bias, score_mod and mask_mod cannot depend on the {axes[placement.dim]} while q is a "
                "DTensor that is sharded by it; call with each rank's to_local() tensors"
            )
