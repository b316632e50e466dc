"""Compiled kernels, run through their real host code."""

from dataclasses import dataclass

import pytest
import torch

from keen_attn.kernels.launch.sparse import selection
from keen_attn.kernels.specs.wide import DivergenceSpec
from keen_attn.runtime.compile import missing_toolchain
from simulator import SimulationError, simulate
from tiny_kernels import Staging

pytestmark = pytest.mark.skipif(bool(missing_toolchain()), reason="needs the toolchain")


@dataclass(frozen=True)
class Product:
    """`a @ b` of 16 by 16 and 16 by 8 values, through the DSL's own copies and layouts."""

    dtype: str
    depth: int

    def build(self):
        import cutlass
        import cutlass.cute as cute
        from cutlass.cute.nvgpu import warp

        dtype, depth = getattr(cutlass, self.dtype), self.depth

        @cute.kernel
        def multiply(a: cute.Tensor, b: cute.Tensor, c: cute.Tensor):
            thread = cute.arch.thread_idx()[0]
            allocator = cutlass.memory.SmemAllocator()
            shared_a = allocator.allocate_tensor(dtype, cute.make_layout((16, 32), stride=(32, 1)), 16)
            shared_b = allocator.allocate_tensor(dtype, cute.make_layout((16, 32), stride=(1, 16)), 16)
            for row in cutlass.range(16):
                shared_a[row, thread], shared_b[row, thread] = a[row, thread], b[thread, row]
            cute.arch.sync_threads()
            mma = cute.make_tiled_mma(warp.MmaF16BF16Op(dtype, cutlass.Float32, (16, 8, depth)))
            own = mma.get_slice(thread)
            held_a = mma.make_fragment_A(own.partition_A(shared_a))
            held_b = mma.make_fragment_B(own.partition_B(shared_b))
            plain = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(False, depth // 4), dtype)
            turned = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(True, depth // 8), dtype)
            copy_a, copy_b = cute.make_tiled_copy_A(plain, mma), cute.make_tiled_copy_B(turned, mma)
            own_a, own_b = copy_a.get_slice(thread), copy_b.get_slice(thread)
            cute.copy(copy_a, own_a.partition_S(shared_a), own_a.retile(held_a))
            cute.copy(copy_b, own_b.partition_S(shared_b), own_b.retile(held_b))
            sums = cute.make_rmem_tensor(mma.partition_shape_C((16, 16)), cutlass.Float32)
            cute.autovec_copy(own.partition_C(c), sums)
            cute.gemm(mma, sums, held_a, held_b, sums)
            cute.autovec_copy(sums, own.partition_C(c))

        @cute.jit
        def launch(a: cute.Tensor, b: cute.Tensor, c: cute.Tensor, stream):
            multiply(a, b, c).launch(grid=1, block=32, stream=stream)

        def fake(dtype, rows, columns):
            return cute.runtime.make_fake_tensor(dtype, (rows, columns), (columns, 1))

        stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
        return launch, (fake(dtype, 16, 32), fake(dtype, 32, 16), fake(cutlass.Float32, 16, 16), stream)


@pytest.mark.parametrize(
    ("arch", "dtype", "depth", "count"),
    [("sm_120a", "BFloat16", 16, 4), ("sm_80", "BFloat16", 16, 8), ("sm_80", "Float16", 8, 8)],
)
def test_products_have_the_layouts_that_the_dsl_expects(arch, dtype, depth, count):
    """Ampere takes a product of depth 16 in two steps."""
    a, b = (torch.randn(shape).to(getattr(torch, dtype.lower())) for shape in ((16, 32), (32, 16)))
    c = torch.randn(16, 16)
    expected = a.double() @ b.double() + c
    with simulate(arch) as simulation:
        simulation.load(Product(dtype, depth))(a, b, c)
    torch.testing.assert_close(c, expected.float())
    assert simulation.launches[0].mma == count


@pytest.mark.parametrize("arch", ["sm_80", "sm_120a"])
def test_a_kernel_of_the_library_with_raw_addresses(arch):
    ids = torch.arange(700, dtype=torch.int32).repeat(5, 1)
    targets, scores = torch.randn(5, 700).softmax(1), torch.randn(5, 700)
    expected = torch.nn.functional.kl_div(scores.log_softmax(1), targets, reduction="none").sum(1)
    slopes = scores.softmax(1) - targets
    with simulate(arch) as simulation:
        kernel, loss = simulation.load(DivergenceSpec()), torch.empty(5)
        numbers = selection(simulation.device, ids, 700, 1)
        kernel(loss, 1.4426950409, numbers, (targets.data_ptr(), scores.data_ptr()))
        torch.testing.assert_close((loss, scores), (expected, slopes))
        with pytest.raises(SimulationError, match="outside every live tensor"):
            kernel(loss, 1.0, numbers, (targets.clone().data_ptr(), scores.data_ptr()))


@dataclass(frozen=True)
class Describing:
    """It makes a tensor map for an address."""

    def build(self):
        import cutlass
        import cutlass.cute as cute
        from cutlass.experimental.cuda import TensorMap, create_tensor_map_tiled

        @cute.kernel
        def ignore(tensor_map: cutlass.GridConstant[TensorMap]):
            pass

        @cute.jit
        def launch(address: cutlass.Int64, stream):
            tensor_map = create_tensor_map_tiled(address, cutlass.Float16, [64, 64], [8], [64, 8])
            ignore(tensor_map).launch(grid=1, block=32, stream=stream)

        return launch, (cutlass.Int64(0), cute.runtime.make_fake_stream())


def test_the_driver_refuses_a_misaligned_tensor_map():
    with simulate("sm_90a") as simulation:
        with pytest.raises(SimulationError, match="refused"):
            simulation.load(Describing())(1032, 0)
        simulation.load(Describing())(1024, 0)


def test_a_short_tensor_is_reported_with_the_place():
    place = r"shift.*block \(0, 0, 0\), thread 31, at\n +line \d+: ld.global.*\n.* at 124 in one of 124 bytes"
    with simulate() as simulation, pytest.raises(SimulationError, match=place):
        simulation.load(Staging(128))(torch.zeros(31), 0)


def test_too_much_shared_memory():
    with simulate("sm_120a") as simulation, pytest.raises(SimulationError, match="shared memory"):
        simulation.load(Staging(100 * 1024))(torch.zeros(32), 0)


def test_new_tensors_hold_nan():
    with simulate():
        assert all(torch.empty(size).isnan().all() for size in (3, 1000, 1 << 20))
