"""Validated calls on DTensors. Each rank runs the operator on its own shard, as on plain tensors.

Axes are spelled with a letter for each dimension: `b` batch, `h` head, `t` query, and `.` for one that every
rank needs whole.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keen_attn.masks import FlatMask
from keen_attn.ops.derivatives import guarded

_WORDS = {"b": "batch", "h": "head", "t": "query"}

# There the backwards of `to_local` and `redistribute` detach their results.
_CUTS_GRAPHS = torch.__version__ < "2.13"


def is_sharded(*tensors: object) -> bool:
    """Whether any is a DTensor. Importing that class would take a second."""
    for x in tensors:
        if type(x) is not Tensor and hasattr(x, "placements"):
            return True
    return False


class Layout:
    """Which axis each dimension of a device mesh splits. A call's first operand decides."""

    def __init__(self, name: str, lead: Any, axes: str) -> None:
        if not is_sharded(lead):
            raise TypeError(f"{name} must be a DTensor when another operand is one, got a plain tensor")
        self.mesh = lead.device_mesh
        self.splits: list[str | None] = []
        for placement in lead.placements:
            axis = axes[placement.dim] if type(placement).__name__ == "Shard" else None
            if axis == "." or (axis is None and not placement.is_replicate()):
                ways = [f"{_WORDS[each]} (dimension {dim})" for dim, each in enumerate(axes) if each != "."]
                raise ValueError(
                    f"{name} must be replicated or sharded by {' or '.join(ways)}, got {lead.placements}"
                )
            self.splits.append(axis)
        self.sizes = {axis: lead.shape[dim] for dim, axis in enumerate(axes)}

    def local(self, name: str, x: Any, axes: str) -> Any:
        """This rank's part of an operand, whose last dimensions `axes` spells. A plain one is replicated."""
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        if not isinstance(x, Tensor):
            return x
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, [Replicate()] * len(self.splits), run_check=False)
        elif x.device_mesh != self.mesh:
            raise ValueError(f"{name} must be on the other operands' {self.mesh}, got {x.device_mesh}")

        placements: list[Any] = []
        of_gradient: list[Any] = []
        for axis in self.splits:
            dim = -1 if axis is None or axis not in axes else axes.index(axis) + x.ndim - len(axes)
            if axis is None or dim < 0 or (x.shape[dim] == 1 and self.sizes[axis] != 1):
                # Ranks that split the work and share this operand each find a part of its gradient.
                placements.append(Replicate())
                of_gradient.append(Replicate() if axis is None else Partial())
                continue
            ranks = 1
            for mesh_dim, other in enumerate(self.splits):
                ranks *= self.mesh.size(mesh_dim) if other == axis else 1
            if x.shape[dim] % ranks != 0:
                raise ValueError(
                    f"{name} must split evenly by {_WORDS[axis]} over {ranks} ranks, "
                    f"got shape {list(x.shape)}"
                )
            placements.append(Shard(dim))
            of_gradient.append(Shard(dim))
        return x.redistribute(self.mesh, placements).to_local(grad_placements=of_gradient)

    def whole(self, result: Tensor, axes: str) -> Tensor:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        placements = [Replicate() if axis is None else Shard(axes.index(axis)) for axis in self.splits]
        return DTensor.from_local(result, self.mesh, placements, run_check=False)


def attention(run: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, call: tuple[Any, ...]) -> Tensor:
    """Softmax or HSTU attention. A packed batch is split by head only: equal runs of rows cut sequences."""
    return _guarded(lambda *operands: _attention(run, call, *operands), [q, k, v])


def _attention(run: Callable[..., Tensor], call: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    axes = "bh.." if q.ndim == 4 else ".h."
    layout = Layout("q", q, axes)
    q, k, v = (layout.local(name, x, axes) for name, x in (("q", q), ("k", k), ("v", v)))
    fields = [layout.local("cu_seqlens_q", call[0], "."), layout.local("cu_seqlens_k", call[1], ".")]
    for field in call[2:]:
        if isinstance(field, FlatMask):
            bounds = layout.local("mask.bounds", field.bounds, "b...")
            targets = layout.local("mask.num_targets", field.num_targets, "b")
            contexts = layout.local("mask.num_contexts", field.num_contexts, "b")
            fields.append(field._replace(bounds=bounds, num_targets=targets, num_contexts=contexts))
        else:
            fields.append(layout.local("mask", field, "bh.."))
    return layout.whole(run(q, k, v, tuple(fields)), axes)


def run(function: Callable[..., Any], spelling: str, tensors: dict[str, Any], *others: Any) -> Any:
    """`function(*tensors.values(), *others)`, with axes spelled as in `"th. .. -> t."`."""
    inputs, outputs = (side.split() for side in spelling.split("->"))
    names = list(tensors)

    def on_shards(*operands: Any) -> Any:
        layout = Layout(names[0], operands[0], inputs[0])
        result = function(*[layout.local(names[i], x, inputs[i]) for i, x in enumerate(operands)], *others)
        if len(outputs) == 1:
            return layout.whole(result, outputs[0])
        return tuple(layout.whole(x, outputs[i]) for i, x in enumerate(result))

    return _guarded(on_shards, list(tensors.values()))


def _guarded(function: Callable[..., Any], operands: list[Any]) -> Any:
    return guarded(function, operands) if _CUTS_GRAPHS and not is_compiling() else function(*operands)
