"""Changes to a model's own code, which are made when it first asks for `attn_implementation="keen"`."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from keen_attn.errors import UnsupportedError
from keen_attn.integrations.transformers.packing import NAME
from keen_attn.ops import context_parallel

# Each calls attention once for every image or window in its `cu_seqlens`, and passes its keywords on.
_TOWERS = {
    "modeling_qwen2_vl": "VisionAttention",
    "modeling_qwen2_5_vl": "Qwen2_5_VLVisionAttention",
    "modeling_qwen3_vl": "Qwen3VLVisionAttention",
}

_ALTERNATIVES = "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn"
_eager_only: set[str] = set()  # names of modules


def knows_only_eager(layer: nn.Module) -> bool:
    """Whether its model has no other attention. That reads only the mask, so `is_causal` may be wrong."""
    return type(layer).__module__ in _eager_only


@functools.cache
def watch_models() -> None:
    """transformers has no hook for this, so its check of the name is wrapped. Others see no change."""
    stock = PreTrainedModel.get_correct_attn_implementation

    def get_correct_attn_implementation(self: Any, *arguments: Any, **keywords: Any) -> str:
        if (name := stock(self, *arguments, **keywords)) == NAME:
            for kind in type(self).__mro__:
                if kind.__module__.startswith("transformers.models."):
                    _adapt(kind.__module__)
        return name

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation


@functools.cache
def _adapt(module_name: str) -> None:
    module = sys.modules[module_name]
    for name, table in list(vars(module).items()):
        if name.endswith("ATTENTION_CLASSES") and type(table) is dict:
            setattr(module, name, _Classes(table))
    models = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, PreTrainedModel)]
    if not any(getattr(x, name, False) for x in models for name in _ALTERNATIVES):
        _eager_only.add(module_name)
    if tower := getattr(module, _TOWERS.get(module_name.rpartition(".")[2], ""), None):
        tower.forward = _in_one_call(tower.forward)


class _Classes(dict):
    """The attention layers of a model that has one for each implementation."""

    def __missing__(self, name: str) -> NoReturn:
        if name != NAME:
            raise KeyError(name)
        advice = '"sdpa", and call ka.override_sdpa()' if "sdpa" in self else '"eager"'
        raise UnsupportedError(
            f"this model's {next(iter(self.values())).__name__} does not call transformers' attention "
            'interface, so it cannot take attn_implementation="keen". '
            f"Load it with attn_implementation={advice}"
        )


def _in_one_call(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Show the layer one long image, and hand the true offsets to our attention."""

    @functools.wraps(stock)
    def forward(
        self: Any, hidden_states: Tensor, cu_seqlens: Tensor, *others: Any, **keywords: Any
    ) -> Tensor:
        # fp32 on a GPU goes to PyTorch's SDPA, which has no packed form.
        is_fp32 = hidden_states.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
        if self.config._attn_implementation == NAME and not context_parallel.active():
            if not (hidden_states.is_cuda and is_fp32):
                keywords["patch_offsets"] = cu_seqlens.to(hidden_states.device)
                cu_seqlens = torch.tensor([0, hidden_states.shape[0]], device="cpu")
        return stock(self, hidden_states, cu_seqlens, *others, **keywords)

    return forward
