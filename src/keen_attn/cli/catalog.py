"""Which kernels each operator has. No other part of the command knows a launcher."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from keen_attn.kernels.launch import hstu, indexer, indexer_loss, softmax, sparse
from keen_attn.kernels.specs import KernelSpec
from keen_attn.kernels.specs.indexer import HEAD_DIM, RangesSpec
from keen_attn.kernels.specs.wide import INDEX_DIM, VALUE_DIM, DivergenceSpec
from keen_attn.runtime.compile import missing_toolchain
from keen_attn.runtime.targets import HOPPER

_BOTH = False, True


class Variant(NamedTuple):
    """What a kernel may depend on. The defaults are the sizes that `info`, `check` and `bench` use."""

    dtype: torch.dtype = torch.bfloat16
    sizes: tuple[int, int] = (128, 128)  # D and Dv of HSTU and softmax attention
    mask: Any = "band"
    page_size: int = 32
    index_heads: int = 32
    latent_dim: int = 576  # D of sparse MLA


class Kernels(NamedTuple):
    """Both functions take a target first."""

    unsupported: Callable[[str, Variant], list[str]]
    specs: Callable[[str, Variant], list[KernelSpec]]  # of every pass, for a variant that is supported


def obstacles(operator: str, target: str, variant: Variant) -> list[str]:
    """Every reason why `operator` would get no kernel on this machine's toolchain."""
    missing = missing_toolchain()
    return KERNELS[operator].unsupported(target, variant) + ([missing] if missing else [])


def _hstu_unsupported(target: str, v: Variant) -> list[str]:
    boolean = ["HSTU attention takes no boolean mask"] if v.mask == "boolean" else []
    return hstu.unsupported(target, v.dtype, *v.sizes) + boolean


def _paged_unsupported(target: str, v: Variant) -> list[str]:
    return _hstu_unsupported(target, v) + ([] if v.sizes[0] == v.sizes[1] else ["pages need Dv equal to D"])


def _hstu(arch: str, v: Variant) -> list[KernelSpec]:
    return [hstu.make_spec(v.dtype, *v.sizes, v.mask, back, arch=arch) for back in _BOTH]


def _paged(arch: str, v: Variant) -> list[KernelSpec]:
    besides = _BOTH if v.mask == "targets" else (False,)
    return [
        hstu.make_spec(v.dtype, *v.sizes, v.mask, False, v.page_size, beside, arch=arch) for beside in besides
    ]


def _softmax(arch: str, v: Variant) -> list[KernelSpec]:
    anchors = _BOTH if arch == HOPPER and softmax.stats_width(*v.sizes, False) > 2 else (False,)
    return [
        softmax.make_spec(v.dtype, *v.sizes, v.mask, back, anchor, arch=arch)
        for anchor in anchors
        for back in _BOTH
    ]


def _indexer(arch: str, v: Variant) -> list[KernelSpec]:
    scalings = _BOTH if v.dtype == torch.float8_e4m3fn else (False,)
    return [*(indexer.make_spec(arch, v.dtype, v.index_heads, scaled) for scaled in scalings), RangesSpec()]


def _sparse(arch: str, v: Variant) -> list[KernelSpec]:
    backwards = (sparse.make_spec(v.dtype, v.latent_dim, True, exact, arch=arch) for exact in _BOTH)
    return [*(sparse.make_spec(v.dtype, v.latent_dim, saves=saves, arch=arch) for saves in _BOTH), *backwards]


def _loss(arch: str, v: Variant) -> list[KernelSpec]:
    sums = (indexer_loss.head_sums_spec(v.dtype, width, arch=arch) for width in (v.latent_dim, INDEX_DIM))
    return [
        *sums,
        DivergenceSpec(),
        *(indexer_loss.gradients_spec(v.dtype, exact, arch=arch) for exact in _BOTH),
    ]


KERNELS = {
    "hstu": Kernels(_hstu_unsupported, _hstu),
    "hstu-paged": Kernels(_paged_unsupported, _paged),
    "softmax": Kernels(lambda target, v: softmax.unsupported(target, v.dtype, *v.sizes), _softmax),
    "indexer": Kernels(
        lambda target, v: indexer.unsupported(target, v.dtype, HEAD_DIM, v.index_heads, 1), _indexer
    ),
    "sparse-mla": Kernels(
        lambda target, v: sparse.unsupported(target, v.dtype, v.latent_dim, VALUE_DIM), _sparse
    ),
    "indexer-loss": Kernels(
        lambda target, v: indexer_loss.unsupported(target, v.dtype, INDEX_DIM, v.latent_dim), _loss
    ),
}
