"""Carrying the indexers' losses from the attention layers to a model's output.

A loss leaves its decoder layer as one more result. Checkpointing, FSDP and the compiler all follow a layer's
results, and would miss a tensor put aside. It is taken off again before the model's own code sees it.
"""

import dataclasses
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from keen_attn.errors import UnsupportedError

_OUTPUTS: dict[type, type] = {}  # each kind of output, and its subclass with an `indexer_loss`


class Losses:
    """Goes down to the layers as a keyword. FSDP and accelerate would hand on a copy of a plain list."""

    def __init__(self) -> None:
        self.found: list[Tensor] = []


def check_collected(layer: nn.Module, stage: str | None) -> None:
    """For a layer with an indexer that has been given no `Losses`."""
    if stage is not None and layer.training:
        raise UnsupportedError(
            "with train_indexer, call the whole model in training, since that adds the indexers' loss. "
            "To call a part of it, put that in eval mode, or call use_sparse_kernels with no train_indexer"
        )


def owners(module: nn.Module, indexers: Collection[nn.Module]) -> Iterator[Any]:
    """The outermost transformers models that hold any of the indexers."""
    if not isinstance(module, PreTrainedModel):
        for child in module.children():
            yield from owners(child, indexers)
    elif any(part in indexers for part in module.modules()):
        yield module


def collect_losses(model: Any, indexers: Collection[nn.Module], weight: float | None) -> None:
    """From now on the model reports its indexers' loss in training, or with no weight it stops."""
    prepared = hasattr(model, "_indexer_loss_weight")
    if prepared or weight is not None:
        model._indexer_loss_weight = weight
    if prepared or weight is None:
        return
    # All layers get the new class, since a policy for sharding may look for that of the first.
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            _make_reporting(layer, any(part in indexers for part in layer.modules()))
    # PEFT calls `forward` itself, which passes over hooks. `Trainer` and `generate` read its signature.
    stock = model.forward
    forward = functools.partial(_forward, model, stock, tuple(inspect.signature(stock).parameters))
    model.forward = functools.update_wrapper(forward, stock, updated=())
    _extend_outputs(type(model))


class _Reporting(nn.Module):
    """Comes before a decoder layer's own class."""

    _has_indexer: bool
    _stock_class: type

    def __call__(self, *args: Any, indexer_losses: Losses | None = None, **kwargs: Any) -> Any:
        if indexer_losses is None or not self._has_indexer:
            return super().__call__(*args, **kwargs)
        *results, loss = super().__call__(*args, with_indexer_loss=True, **kwargs)
        indexer_losses.found.append(loss)
        return results[0] if len(results) == 1 else tuple(results)

    def forward(self, *args: Any, with_indexer_loss: bool = False, **kwargs: Any) -> Any:
        if not with_indexer_loss:
            return super().forward(*args, **kwargs)
        own = Losses()
        results = super().forward(*args, indexer_losses=own, **kwargs)
        return *(results if isinstance(results, tuple) else (results,)), own.found.pop()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """By its name, pickle would find the stock class."""
        return _blank, (self._stock_class,), self.__getstate__()


@functools.cache
def _reporting(stock: type) -> type:
    return type(stock.__name__, (_Reporting, stock), {"_stock_class": stock, "__module__": stock.__module__})


def _blank(stock: type) -> object:
    return object.__new__(_reporting(stock))


def _make_reporting(layer: Any, has_indexer: bool) -> None:
    layer._has_indexer = has_indexer
    if not isinstance(layer, _Reporting):
        layer.__class__ = _reporting(layer.__class__)
        if hasattr(layer, "_old_forward"):  # which accelerate calls in a layer that it places or offloads
            layer._old_forward = MethodType(type(layer).forward, layer)


def _extend_outputs(model_class: type) -> None:
    """Ahead of a call, since a compiled graph cannot make a class."""
    for base in model_class.__mro__:
        for kind in list(vars(sys.modules[base.__module__]).values()):
            if isinstance(kind, type) and ModelOutput in kind.__mro__[1:] and kind not in _OUTPUTS:
                _extend(kind)


def _extend(kind: type) -> None:
    field = "indexer_loss", Tensor | None, dataclasses.field(default=None)
    # pickle could not find this class by its name.
    methods = {"__reduce__": lambda output: (_extended, (kind, dict(output)))}
    name = f"{kind.__name__}WithIndexerLoss"
    _OUTPUTS[kind] = dataclasses.make_dataclass(name, [field], bases=(kind,), namespace=methods)


def _extended(kind: type, fields: dict[str, Any]) -> Any:
    if kind not in _OUTPUTS:
        _extend(kind)
    return _OUTPUTS[kind](**fields)


def _forward(
    model: Any, stock: Callable[..., Any], names: tuple[str, ...], /, *args: Any, **kwargs: Any
) -> Any:
    weight = model._indexer_loss_weight
    if weight is None or not model.training or "indexer_losses" in kwargs:
        return stock(*args, **kwargs)
    losses, return_dict = Losses(), kwargs.pop("return_dict", None)
    output = stock(*args, **kwargs, indexer_losses=losses, return_dict=True)
    found, losses.found = losses.found, []  # a checkpoint may keep `losses` for as long as their graph lives
    loss = torch.stack([each.to(found[-1].device) for each in found]).mean()
    if not is_compiling() and torch.is_grad_enabled() and not loss.requires_grad:
        warnings.warn(
            "train_indexer has no effect, since the indexers' loss has no gradient. Unfreeze the indexers "
            "or give them an adapter, and checkpoint with use_reentrant=False",
            stacklevel=2,
        )

    fields = {name: value for name, value in output.items()}  # noqa: C416
    if "loss" in fields:
        share = _share(model, dict(zip(names, args, strict=False)) | kwargs, loss.device)
        fields["loss"] = fields["loss"] + (loss * (weight * share)).to(fields["loss"].device)
    output = _extended(type(output), {**fields, "indexer_loss": loss})
    return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _share(model: Any, arguments: dict[str, Any], device: torch.device) -> Tensor | float:
    """This call's part of an optimiser's step. `Trainer` sums the losses of calls that it gives a total."""
    total, labels = arguments.get("num_items_in_batch"), arguments.get("shift_labels")
    if total is None:
        return 1.0
    if labels is None:  # counted as `Trainer` counts the total
        shifts = LOSS_MAPPING.get(model.loss_type) is ForCausalLMLoss
        labels = arguments["labels"][..., 1:] if shifts else arguments["labels"]
    return (labels != -100).sum().to(device) / torch.as_tensor(total, device=device)
