"""What is checked, where, and with what result."""

import functools
from typing import Literal, NamedTuple

import torch

from keen_attn.kernels.launch import hstu, softmax
from keen_attn.kernels.specs.attention import AttentionSpec, MaskKind
from keen_attn.runtime.devices import describe, driver_version


class Trial(NamedTuple):
    """One compiled kernel, in values that survive JSON. Calls that share a kernel share its trial."""

    softmax: bool
    dtype: str
    head_dim: int
    value_dim: int
    mask: MaskKind
    backward: bool = False
    page_size: int = 0
    beside: bool = False

    @staticmethod
    def of(spec: AttentionSpec) -> "Trial":
        sizes, backward = (spec.head_dim, spec.value_dim), spec.sweeps[0].outputs != ("out",)
        return Trial(spec.softmax, spec.dtype, *sizes, spec.mask, backward, spec.page_rows, spec.beside)

    def spec(self, arch: str) -> AttentionSpec:
        facts = getattr(torch, self.dtype), self.head_dim, self.value_dim, self.mask, self.backward
        if self.softmax:
            return softmax.make_spec(*facts, arch=arch)
        return hstu.make_spec(*facts, self.page_size, self.beside, arch=arch)

    def with_forward(self) -> tuple["Trial", ...]:
        """The kernels that running it takes: a softmax backward reads what its forward saves."""
        return (self._replace(backward=False), self) if self.softmax and self.backward else (self,)

    def __str__(self) -> str:
        name = f"{'softmax' if self.softmax else 'HSTU'} {'backward' if self.backward else 'forward'}"
        pages = f", pages of {self.page_size}" * bool(self.page_size) + ", targets beside" * self.beside
        return f"{name} ({self.dtype}, {self.head_dim}/{self.value_dim}, {self.mask} mask{pages})"


class Gpu(NamedTuple):
    """GPUs that agree in all of this share their verdicts."""

    name: str
    target: str
    sm_count: int
    arch: str
    driver: str


@functools.cache
def identify(index: int) -> Gpu:
    return Gpu(torch.cuda.get_device_name(index), *describe(index), driver_version())


class Verdict(NamedTuple):
    # "undecided" says nothing of the kernel, so the cache never holds it.
    outcome: Literal["passed", "failed", "undecided"]
    detail: str
