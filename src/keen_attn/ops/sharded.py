"""Validated calls on DTensors. Each rank runs the operator on its own shard, as on plain tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keen_attn.ops.derivatives import guarded
from keen_attn.ops.parameters import Parameters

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


def run(function: Callable[..., Any], parameters: Parameters, arguments: Any, outputs: list[str]) -> Any:
    """`function(*arguments)`, whose results have those axes. Packed operands are split by head only."""
    flat, count = parameters.flatten(arguments), parameters.tensor_count

    def on_shards(*tensors: Any) -> Any:
        rank, names = tensors[0].ndim, parameters.tensor_names
        axes = [_spelling(x.operand.axes, rank) if x.operand else "" for x in parameters.fields[:count]]
        layout = Layout(names[0], tensors[0], axes[0])
        local = [layout.local(names[i], x, axes[i]) for i, x in enumerate(tensors)]
        result = function(*parameters.nest((*local, *flat[count:])))
        if len(outputs) == 1:
            return layout.whole(result, _spelling(outputs[0], rank))
        return tuple(layout.whole(x, _spelling(outputs[i], rank)) for i, x in enumerate(result))

    return (
        guarded(on_shards, list(flat[:count]))
        if _CUTS_GRAPHS and not is_compiling()
        else on_shards(*flat[:count])
    )


def _spelling(axes: str, rank: int) -> str:
    """Of alternatives, the one for operands of that rank."""
    choices = axes.split(" ")
    return choices[0] if len(choices[0]) == rank else choices[-1]
