"""The families of kernels: everything in which their launchers differ."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from keen_attn.kernels.launch import staging
from keen_attn.kernels.specs.attention import AttentionSpec
from keen_attn.kernels.specs.indexer import AnyIndexerSpec, IndexerSpec, WarpIndexerSpec
from keen_attn.kernels.specs.tuning import sm80, sm80_sparse, sm90, sm90_softmax, sm90_wide, sm100
from keen_attn.kernels.specs.variant import Variant
from keen_attn.runtime.targets import BLACKWELL, HOPPER, Limits


class Family(NamedTuple):
    attention: Mapping[str, Callable[[Variant, Limits], AttentionSpec]]  # for each weighting
    read: Callable[[Tensor], Tensor]  # gives an input of attention, or a copy that its kernels can read
    indexer: type[AnyIndexerSpec]
    sparse: Any  # the module that tunes sparse MLA and the indexer's loss
    anchors: bool = True  # whether it has softmax's anchored backward


_WARP_LEVEL = Family(
    {"silu": sm80.attention, "softmax": sm80.attention},
    staging.readable_in_eights,
    WarpIndexerSpec,
    sm80_sparse,
)
_HOPPER = Family(
    {"silu": sm90.attention, "softmax": sm90_softmax.attention}, staging.readable, IndexerSpec, sm90_wide
)
_BLACKWELL = _WARP_LEVEL._replace(
    attention={"silu": sm100.attention, "softmax": sm100.attention},
    read=staging.readable_with_room,
    anchors=False,
)
_FAMILIES = {HOPPER: _HOPPER, **dict.fromkeys(BLACKWELL, _BLACKWELL)}


def family_of(arch: str) -> Family:
    return _FAMILIES.get(arch, _WARP_LEVEL)
