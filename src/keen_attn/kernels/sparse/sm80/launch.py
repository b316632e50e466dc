"""Sparse MLA has a kernel for each height of block, all in one object, so that no head count compiles."""

import dataclasses
from typing import Any

import cutlass
import cutlass.cute as cute

from keen_attn.kernels.sparse.sm80 import backward as sparse_backward
from keen_attn.kernels.sparse.sm80 import forward as sparse_forward
from keen_attn.kernels.sparse.softmax import SparseCall
from keen_attn.kernels.specs.wide import SparseTiling


def launch(call: SparseCall, stream: Any) -> None:
    _launch_first_that_fits(call, call.spec.tilings, stream)


@cute.jit
def _launch_first_that_fits(call: SparseCall, tilings: cutlass.Constexpr[tuple], stream: Any) -> None:
    """The choice of `WarpSparseSpec.tiling`."""
    if cutlass.const_expr(len(tilings) == 1):
        _launch(call, tilings[0], stream)
    else:
        if call.selection.heads <= tilings[0].rows:
            _launch(call, tilings[0], stream)
        else:
            _launch_first_that_fits(call, tilings[1:], stream)


def _launch(call: SparseCall, tiling: SparseTiling, stream: Any) -> None:
    call = dataclasses.replace(call, selection=dataclasses.replace(call.selection, rows=tiling.rows))
    (sparse_backward if call.spec.backward else sparse_forward).launch(call, tiling, stream)
