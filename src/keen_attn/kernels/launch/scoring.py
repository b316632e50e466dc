"""The host's side of a call's `Scoring`: its arguments, and the buffers that its gradients go through."""

import math
from typing import Any

import torch
from torch import Tensor

from keen_attn.expressions import MOST_TABLES, parse
from keen_attn.kernels.launch.arguments import Launch
from keen_attn.kernels.specs.attention import MAX_ROWS, AttentionSpec
from keen_attn.kernels.specs.scoring import (
    BIAS_KEYS,
    BIAS_QUERIES,
    SINK_PARTS,
    Changes,
    Settings,
    bias_slot,
    lacking,
    narrow_axes,
)
from keen_attn.kernels.specs.variant import Variant
from keen_attn.options import Scoring, Tensors

# Blocks add to their own copies of a small table's gradient, so that they do not queue at a few addresses.
# All the copies together have at most this many elements, which stay in L2.
_COPIED_ELEMENTS = 2**21


def changes_of(scoring: Scoring, tensors: Tensors, learning: int = 0) -> Changes:
    """Bit N of `learning` is set if table N gets a gradient."""
    learned = tuple(slot for slot in range(MOST_TABLES) if learning >> slot & 1)
    has = {"dropout": scoring.dropout > 0, "sink": "sink" in tensors, "lse": tensors.keys() & {"lse", "dlse"}}
    return Changes(scoring.expression, learned, tuple(name for name, wanted in has.items() if wanted))


def unsupported(changes: Changes | None, repeats: bool) -> list[str]:
    """`repeats` says that a table's gradient must have the same bits on each run."""
    reasons = [f"the kernels lack {name}" for name in lacking(changes.expression)] if changes else []
    return reasons + ["the kernels sum the gradient of a bias or captured tensor in varying order"] * repeats


def _copies(table: Tensor, blocks: int) -> int:
    return max(min(_COPIED_ELEMENTS // table.numel(), blocks), 1)


def _bias_sums_shape(bias: Tensor) -> tuple[int, ...]:
    """See `BiasSums`."""
    *others, queries, keys = bias.shape
    marks = -(-queries // BIAS_QUERIES)
    return *others, -(-keys // BIAS_KEYS), marks * BIAS_QUERIES * BIAS_KEYS + -(-(marks + 2) // 32) * 32


def _staged_slot(spec: AttentionSpec) -> int | None:
    """Of a bias that some sweep reads by TMA."""
    return bias_slot(spec.expression) if any(sweep.bias_stages for sweep in spec.all_sweeps) else None


def _addressable(bias: Tensor, fills: bool = True) -> Tensor:
    """Itself if TMA can read it, and otherwise a copy with padded rows. What is expanded stays so."""
    steps = (stride for size, stride in zip(bias.shape[:-1], bias.stride(), strict=False) if size > 1)
    if (
        bias.stride(-1) == 1
        and bias.data_ptr() % 16 == 0
        and all(x % 8 == 0 for x in steps)
        and bias.stride(-2)
    ):
        return bias
    own = bias.detach()[tuple(slice(None if stride else 1) for stride in bias.stride()[:-2])]
    keys = own.shape[-1]
    copy = own.new_empty(*own.shape[:-1], keys + -keys % 8, device=None if fills else "meta")[..., :keys]
    return (copy.copy_(own) if fills else copy).expand(bias.shape)


def with_addressable_bias(launch: Launch, spec: AttentionSpec) -> Launch:
    if (slot := _staged_slot(spec)) is None:
        return launch
    name = f"table{slot}"
    return lambda tensors: launch(tensors | {name: _addressable(tensors[name])})


def numbers(variant: AttentionSpec, scoring: Scoring, tensors: Tensors, blocks: int) -> list[int]:
    """See `Settings`."""
    longest = (MAX_ROWS if x < 0 else min(x, MAX_ROWS) for x in scoring.longest)
    block_size = (min(x, MAX_ROWS) for x in scoring.block_size)
    found: list[Any] = [*Settings(scoring.dropout, *block_size, *longest), *scoring.integers]
    for slot in range(parse(variant.expression).count("table")):
        table = tensors[f"table{slot}"]
        if slot == _staged_slot(variant):
            table = _addressable(table, fills=False)
        found += [*table.shape, *_checked(variant, slot, table, [x * table.itemsize for x in table.stride()])]
        if slot in variant.learned and slot == bias_slot(variant.expression):
            shape = _bias_sums_shape(table)
            *strides, row = (math.prod(shape[axis:]) * 4 for axis in range(1, table.ndim))
            found += [*strides, 0, row, 1, 0]
        elif slot in variant.learned:
            dense = [math.prod(table.shape[axis + 1 :]) * 4 for axis in range(table.ndim)]
            found += [*_checked(variant, slot, table, dense), _copies(table, blocks), table.numel() * 4]
    return found


def _checked(variant: Variant, slot: int, table: Tensor, strides: list[int]) -> list[int]:
    for axis, (size, stride) in enumerate(zip(table.shape, strides, strict=True)):
        if size >= 2**31 or (
            size > 1 and stride >= 2**32 and (slot, axis) in narrow_axes(variant.expression)
        ):
            raise ValueError(
                f"dimension {axis} of a bias or captured tensor of shape {list(table.shape)} is too large: "
                "the kernels need under 2 ** 31 entries, and under 4 GiB between two that a tile reads"
            )
    return strides


def made(variant: Variant, tensors: Tensors) -> list[str]:
    """The names of what `with_buffers` adds to a call's tensors."""
    names = ["pulls"] * ("dsink" in tensors) + ["stats"] * ("lse" in tensors)
    return names + [f"sums{slot}" for slot in variant.learned]


def with_buffers(launch: Launch, variant: Variant, blocks: int) -> Launch:
    """`launch`, between making what its kernels need of those tensors and finishing their gradients."""

    bias = bias_slot(variant.expression)

    def buffered(tensors: Tensors) -> None:
        q, made = tensors["q"], {}

        def floats(*shape: int) -> Tensor:
            return q.new_empty(shape, dtype=torch.float32)

        for name in tensors.keys() & {"sink", "k_scales", "v_scales"}:
            made[name] = tensors[name].detach().float().contiguous()
        if "dsink" in tensors:
            made["pulls"] = floats(q.shape[1], SINK_PARTS)
        if "dlse" in tensors:  # as `[heads, rows]`
            made["dlse"] = tensors["dlse"].detach().transpose(0, 1).contiguous()
        if "lse" in tensors and "stats" not in tensors:
            made["stats"] = floats(tensors["lse"].numel(), 2)
        for slot in variant.learned:
            table = tensors[f"table{slot}"]
            if slot == bias:  # which the pass clears itself
                made[f"sums{slot}"] = floats(*_bias_sums_shape(table))
            else:
                made[f"sums{slot}"] = floats(_copies(table, blocks), *table.shape).zero_()
        launch(tensors | made)
        for slot in {*variant.learned} - {bias}:
            sums = made[f"sums{slot}"]
            tensors[f"dtable{slot}"].copy_(sums[0] if len(sums) == 1 else sums.sum(0))
        if "pulls" in made:
            tensors["dsink"].copy_(made["pulls"].sum(1))

    return buffered
