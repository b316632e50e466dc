"""keen-attn as an attention backend of Hugging Face diffusers."""

from importlib.util import find_spec
from typing import Any

from torch import Tensor

from keen_attn.errors import UnsupportedError
from keen_attn.ops.backends import Backend
from keen_attn.ops.sdpa import scaled_dot_product_attention
from keen_attn.ops.softmax import Precision, check_options

if find_spec("diffusers") is None:
    raise ModuleNotFoundError(f"{__name__} needs diffusers: pip install 'diffusers>=0.44'", name="diffusers")

from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

__all__ = ["register"]

NAME = "keen"


def register(*, backend: Backend = "auto", precision: Precision = "high") -> None:
    """Make `set_attention_backend("keen")` available. A later call changes the options for every model.

    Args:
        backend: as in `ka.scaled_dot_product_attention`. `"cute"` is strict.
        precision: as in `ka.attention`.
    """
    check_options(None, precision, False, backend)

    # diffusers passes only the keywords that this signature names, and drops others in silence.
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: Any = None,
    ) -> Tensor:
        if return_lse or _parallel_config is not None:
            asked = "return_lse" if return_lse else "diffusers' context parallelism"
            raise UnsupportedError(f'the attention backend "keen" does not take {asked}')
        if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
            attn_mask = attn_mask[:, None, None]  # of keys, as in diffusers' native backend
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        options = attn_mask, dropout_p, is_causal, scale, enable_gqa
        return scaled_dot_product_attention(
            q, k, v, *options, precision=precision, backend=backend
        ).transpose(1, 2)

    _AttentionBackendRegistry.register(_member())(attention)


def _member() -> Any:
    """diffusers takes only the members of an enum for names, and has no way to add one."""
    if NAME not in AttentionBackendName._value2member_map_:
        member: Any = str.__new__(AttentionBackendName, NAME)
        member._name_, member._value_ = NAME.upper(), NAME
        setattr(AttentionBackendName, member._name_, member)
        AttentionBackendName._member_names_.append(member._name_)
        AttentionBackendName._member_map_[member._name_] = AttentionBackendName._value2member_map_[NAME] = (
            member
        )
    return AttentionBackendName(NAME)
