"""The compiled function of a `WarmupSpec`: its job's walk, on its family's feed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.runtime import make_fake_stream

from keen_attn.kernels.device.tensors import ELEMENT_TYPES, GlobalTensor, fake_tensor, integers
from keen_attn.kernels.sparse.warmup.gradients import KeysWalk, QueriesWalk
from keen_attn.kernels.sparse.warmup.head_sums import ScoresWalk, TargetsWalk
from keen_attn.kernels.sparse.warmup.norms import NormsWalk
from keen_attn.kernels.sparse.warmup.slab import Slab
from keen_attn.kernels.sparse.warmup.sm80 import feed as sm80
from keen_attn.kernels.sparse.warmup.sm90 import feed as sm90
from keen_attn.kernels.sparse.warmup.walk import Call, Walk
from keen_attn.kernels.specs.warmup import Job, SlabNumbers, WarmupSpec

_WALKS: dict[Job, type[Walk]] = {
    "norms": NormsWalk,
    "scores": ScoresWalk,
    "targets": TargetsWalk,
    "dq": QueriesWalk,
    "dk": KeysWalk,
}
_LAUNCHES = {"sm80": sm80.launch, "sm90": sm90.launch}


@dataclass(frozen=True)
class _Pass:
    spec: WarmupSpec

    @cute.jit
    def run(self, rows: Any, columns: Any, factors: tuple, slab: tuple, numbers: tuple, stream: Any) -> None:
        """`factors` and `numbers` are the other fields of a `Call`."""
        operands = GlobalTensor.of(rows), GlobalTensor.of(columns)
        fields: tuple = *operands, *map(Int32, numbers[:3]), *factors, *numbers[3:], self.spec
        call = Call(Slab.of(slab), *fields)
        _LAUNCHES[self.spec.family](call, _WALKS[self.spec.job], rows, columns, stream)


def build(spec: WarmupSpec) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    tensors = (fake_tensor(ELEMENT_TYPES[spec.dtype]) for _ in range(2))
    numbers = (Float32(0), Float32(0)), integers(len(SlabNumbers._fields)), integers(5)
    return _Pass(spec).run, (*tensors, *numbers, make_fake_stream(use_tvm_ffi_env_stream=True))
