"""What the compiler makes of the kernels for datacenter Blackwell.

Tracing itself refuses more than 512 columns of tensor memory, and a transfer of a width that does not exist.
"""

from dataclasses import replace
from itertools import product

import pytest
import torch

import blackwell_cycles
import sass
from attention_specs import hstu_spec, softmax_spec
from keen_attn.kernels.attention.sm100.shared import Shared
from keen_attn.kernels.device.sm100.memory import BAND
from keen_attn.runtime.compile import missing_toolchain

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason=str(missing_toolchain()))

BF16, FP16 = torch.bfloat16, torch.float16

# Every shape of tile, with each mask. The first five are also simulated.
PASSES = [
    ("sm_100a", hstu_spec, BF16, (128, 128), "targets"),
    ("sm_103a", hstu_spec, FP16, (64, 64), "intervals"),
    ("sm_100a", softmax_spec, BF16, (128, 128), "band"),
    ("sm_103a", softmax_spec, BF16, (256, 256), "boolean"),
    ("sm_100a", softmax_spec, BF16, (512, 512), "band"),
]
SPECS = [
    (make_spec(dtype, *dims, mask, backward, arch=target), target)
    for target, make_spec, dtype, dims, mask in PASSES
    for backward in (False, True)
]
SPECS += [(hstu_spec(BF16, 128, 128, "targets", False, 16, True, arch="sm_100a"), "sm_100a")]
FORWARD = softmax_spec(BF16, 128, 128, "band", arch="sm_100a")


def products(sweep, widths):
    """Those of one step, as `blackwell_cycles.products` gives them."""
    rows, columns = sweep.rows // sweep.row_parts, sweep.tile_columns
    operands = zip(widths[: 1 + sweep.differentiates], sweep.held(widths), strict=False)
    scores = [(rows, columns, first >= held) for width, held in operands for first in range(0, width, 16)]
    sums = [(rows, widths[i] // sweep.slices, False) for i in sweep.summed] * (columns // 16)
    return sorted((scores + sums) * sweep.row_parts)


@pytest.mark.parametrize(("spec", "target"), SPECS, ids=str)
def test_kernels_are_sound(spec, target):
    kernels = sass.kernels(spec, target)
    found = [sorted(blackwell_cycles.products(kernel.sass)) for kernel in kernels if "STTM" in kernel.sass]
    widths = spec.head_dim, spec.value_dim
    assert sorted(found) == sorted(products(sweep, widths) for sweep in spec.sweeps + spec.long)
    for kernel in kernels:
        assert not kernel.too_much_shared_memory and not kernel.spills_in_mma_loops, kernel


@pytest.mark.parametrize(
    ("change", "message"),
    [({"tile_columns": 48}, "no instruction has this width"), ({"slices": 1}, "columns")],
)
def test_tracing_refuses_what_tensor_memory_cannot_do(change, message):
    spec = softmax_spec(BF16, 512, 512, "band", arch="sm_100a")
    with pytest.raises(Exception, match=message):
        sass.kernels(replace(spec, sweeps=(replace(spec.sweeps[0], **change),)), "sm_100a")


def cells(sweep, start, columns):
    """Pairs of a band and a column. Only a product of 64 rows keeps to one band."""
    band, first = divmod(start, BAND)
    return list(product([band] if sweep.rows == 64 else [band, band + 1], range(first, first + columns)))


@pytest.mark.parametrize("make_spec", [hstu_spec, softmax_spec], ids=["hstu", "softmax"])
def test_scores_sums_and_held_rows_lie_apart(make_spec):
    sizes = [*product((64, 128, 256), repeat=2)] + [(512, 512)] * (make_spec is softmax_spec)
    for widths, backward in product(sizes, (False, True)):
        spec = make_spec(BF16, *widths, "band", backward, arch="sm_100a")
        for sweep in spec.sweeps + spec.long:
            shared, operands = Shared.at(0, sweep, widths, None, 0), range(1 + sweep.differentiates)
            scores = {shared.scores_at(job, i) for job in range(2) for i in operands}
            spans = [(start, sweep.tile_columns) for start in scores]
            spans += [(shared.held_at(i), shared.held[i] // 2) for i in operands]
            for part, (index, i) in product(range(sweep.row_parts), enumerate(sweep.summed)):
                spans.append((shared.sums_at(part, index), shared.sum_width(i)))
            taken = [cell for span in spans for cell in cells(sweep, *span)]
            assert len(set(taken)) == len(taken) and set(taken) <= set(product(range(2), range(512))), sweep


def test_held_rows_are_not_counted_as_reads_of_shared_memory():
    cycles = blackwell_cycles.count(softmax_spec(BF16, 512, 512, "band", arch="sm_100a"))
    keys_and_values, rows = 32 * (512 + 256), 128 * (512 - 384)
    assert cycles["shared"] == 2 * (2 * keys_and_values + rows) / 128  # columns are written, then read


def test_the_count_of_cycles_agrees_with_the_arithmetic():
    cycles = blackwell_cycles.count(FORWARD)
    assert cycles["tensor"] == 2 * 2 * 256 * 128 * 128 / 8192 and cycles["exponential"] == 256 * 128 / 16
    assert 3 <= cycles["instructions a score"] < 4
