"""Which kernels each operator has. No other part of the command knows a launcher."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from keen_attn.kernels.launch import hstu, indexer, indexer_loss, softmax, sparse
from keen_attn.kernels.launch.attention import make_spec
from keen_attn.kernels.launch.families import family_of
from keen_attn.kernels.specs import KernelSpec
from keen_attn.kernels.specs.indexer import HEAD_DIM, RangesSpec
from keen_attn.kernels.specs.wide import INDEX_DIM, VALUE_DIM, DivergenceSpec
from keen_attn.runtime.compile import missing_toolchain

_BOTH = False, True


class Sizes(NamedTuple):
    """One choice of `precompile`'s options. The defaults are those that `info`, `check` and `bench` use."""

    dtype: torch.dtype = torch.bfloat16
    head_dims: tuple[int, int] = (128, 128)  # D and Dv of HSTU and softmax attention
    mask: Any = "band"
    page_size: int = 32
    index_heads: int = 32
    latent_dim: int = 576  # D of sparse MLA


class Kernels(NamedTuple):
    """Both functions take a target first."""

    unsupported: Callable[[str, Sizes], list[str]]
    specs: Callable[[str, Sizes], list[KernelSpec]]  # of every pass, for sizes that are supported


def obstacles(operator: str, target: str, sizes: Sizes) -> list[str]:
    """Every reason why `operator` would get no kernel on this machine's toolchain."""
    missing = missing_toolchain()
    return KERNELS[operator].unsupported(target, sizes) + ([missing] if missing else [])


def _hstu_unsupported(target: str, v: Sizes) -> list[str]:
    boolean = ["HSTU attention takes no boolean mask"] if v.mask == "boolean" else []
    return hstu.unsupported(target, v.dtype, *v.head_dims) + boolean


def _paged_unsupported(target: str, v: Sizes) -> list[str]:
    return _hstu_unsupported(target, v) + (
        [] if v.head_dims[0] == v.head_dims[1] else ["pages need Dv equal to D"]
    )


def _hstu(arch: str, v: Sizes) -> list[KernelSpec]:
    return [make_spec(hstu.variant_of(v.dtype, *v.head_dims, v.mask, back), arch) for back in _BOTH]


def _paged(arch: str, v: Sizes) -> list[KernelSpec]:
    besides = _BOTH if v.mask == "targets" else (False,)
    return [
        make_spec(hstu.variant_of(v.dtype, *v.head_dims, v.mask, False, v.page_size, x), arch)
        for x in besides
    ]


def _softmax(arch: str, v: Sizes) -> list[KernelSpec]:
    anchors = _BOTH if family_of(arch).anchors and softmax.stats_width(*v.head_dims, False) > 2 else (False,)
    variants = (softmax.variant_of(v.dtype, *v.head_dims, v.mask, back, x) for x in anchors for back in _BOTH)
    return [make_spec(variant, arch) for variant in variants]


def _indexer(arch: str, v: Sizes) -> list[KernelSpec]:
    scalings = _BOTH if v.dtype == torch.float8_e4m3fn else (False,)
    return [*(indexer.make_spec(arch, v.dtype, v.index_heads, scaled) for scaled in scalings), RangesSpec()]


def _sparse(arch: str, v: Sizes) -> list[KernelSpec]:
    backwards = (sparse.make_spec(v.dtype, v.latent_dim, True, exact, arch=arch) for exact in _BOTH)
    return [*(sparse.make_spec(v.dtype, v.latent_dim, saves=saves, arch=arch) for saves in _BOTH), *backwards]


def _loss(arch: str, v: Sizes) -> list[KernelSpec]:
    sums = (indexer_loss.head_sums_spec(v.dtype, width, arch=arch) for width in (v.latent_dim, INDEX_DIM))
    return [
        *sums,
        DivergenceSpec(),
        *(indexer_loss.gradients_spec(v.dtype, exact, arch=arch) for exact in _BOTH),
    ]


KERNELS = {
    "hstu": Kernels(_hstu_unsupported, _hstu),
    "hstu-paged": Kernels(_paged_unsupported, _paged),
    "softmax": Kernels(lambda target, v: softmax.unsupported(target, v.dtype, *v.head_dims), _softmax),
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
