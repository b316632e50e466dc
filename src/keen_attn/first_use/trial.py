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
    modifications: str = ""  # their names, with spaces between

    @staticmethod
    def of(spec: AttentionSpec) -> "Trial":
        backward = spec.sweeps[0].outputs != ("out",)
        others = spec.page_rows, spec.beside, " ".join(spec.modifications)
        return Trial(spec.softmax, spec.dtype, spec.head_dim, spec.value_dim, spec.mask, backward, *others)

    def spec(self, arch: str) -> AttentionSpec:
        facts = getattr(torch, self.dtype), self.head_dim, self.value_dim, self.mask, self.backward
        if self.softmax:
            return softmax.make_spec(*facts, False, tuple(self.modifications.split()), arch=arch)
        return hstu.make_spec(*facts, self.page_size, self.beside, arch=arch)

    def with_forward(self) -> tuple["Trial", ...]:
        """The kernels that running it takes: a softmax backward reads what its forward saves."""
        return (self._replace(backward=False), self) if self.softmax and self.backward else (self,)

    def __str__(self) -> str:
        name = f"{'softmax' if self.softmax else 'HSTU'} {'backward' if self.backward else 'forward'}"
        pages = f", pages of {self.page_size}" * bool(self.page_size) + ", targets beside" * self.beside
        details = f"{self.dtype}, {self.head_dim}/{self.value_dim}, {self.mask} mask{pages}"
        return f"{name} ({', '.join((details, *self.modifications.split()))})"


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
