"""Specs of kernels that compile in a moment, for testing the runtime and the SASS reader."""

from dataclasses import dataclass


def fake_arguments():
    import cutlass
    import cutlass.cute as cute

    data = cute.runtime.make_fake_tensor(cutlass.Float32, (cute.sym_int(),), (1,))
    return data, cutlass.Int32(0), cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)


@dataclass(frozen=True)
class HostFill:
    """Runs on the host alone, so that a loaded object can be called with no GPU."""

    value: int

    def build(self):
        import cutlass
        import cutlass.cute as cute

        @cute.jit
        def fill(data: cute.Tensor):
            for i in cutlass.range(data.shape[0]):
                data[i] = cutlass.Float32(self.value)

        space = cutlass.AddressSpace.generic
        return fill, (
            cute.runtime.make_fake_tensor(cutlass.Float32, (cute.sym_int(),), (1,), memspace=space),
        )


@dataclass(frozen=True)
class Products:
    """Two kernels: a plain store, and a loop of warp-level matrix products into `tiles` accumulators.

    Blocks of 1,024 threads leave each 64 registers, and a tile takes four, so 32 tiles must spill.
    `lookup` indexes an array by a run-time value after the loop, which puts that array in local memory.
    """

    tiles: int = 1
    lookup: bool = False

    def build(self):
        import cutlass
        import cutlass.cute as cute

        @cute.kernel
        def store(data: cute.Tensor):
            data[cute.arch.thread_idx()[0]] = 1.0

        @cute.kernel
        def multiply(data: cute.Tensor, steps: cutlass.Int32):
            thread = cute.arch.thread_idx()[0]
            op = cute.nvgpu.warp.MmaF16BF16Op(cutlass.Float16, cutlass.Float32, (16, 8, 16))
            mma = cute.make_tiled_mma(op)
            a = cute.make_rmem_tensor(mma.partition_shape_A((16, 16)), cutlass.Float16)
            b = cute.make_rmem_tensor(mma.partition_shape_B((8 * self.tiles, 16)), cutlass.Float16)
            acc = cute.make_rmem_tensor(mma.partition_shape_C((16, 8 * self.tiles)), cutlass.Float32)
            for i in cutlass.range(cute.size(acc), unroll_full=True):
                acc[i] = data[thread + 1024 * i]
            for step in cutlass.range(steps, unroll=1):
                a.fill(data[thread + step].to(cutlass.Float16))
                b.fill(data[step].to(cutlass.Float16))
                cute.gemm(mma, acc, a, b, acc)
            for i in cutlass.range(cute.size(acc), unroll_full=True):
                data[thread + 1024 * i] = acc[i]
            if cutlass.const_expr(self.lookup):
                table = cute.make_rmem_tensor(64, cutlass.Float32)
                for i in cutlass.range(64, unroll_full=True):
                    table[i] = data[i]
                data[thread] = table[steps]

        @cute.jit
        def launch(data: cute.Tensor, steps: cutlass.Int32, stream):
            store(data).launch(grid=1, block=32, stream=stream)
            multiply(data, steps).launch(grid=1, block=1024, stream=stream)

        return launch, fake_arguments()


@dataclass(frozen=True)
class NeedsHopper(Products):
    """Makes a Hopper-only instruction before tracing starts, where the DSL checks its global target."""

    def build(self):
        import cutlass
        from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

        major = OperandMajorMode.K
        warpgroup.MmaF16BF16Op(
            cutlass.Float16, cutlass.Float32, (64, 64, 16), warpgroup.OperandSource.SMEM, major, major
        )
        return super().build()


@dataclass(frozen=True)
class Staging:
    """Takes `size` bytes of shared memory."""

    size: int

    def build(self):
        import cutlass
        import cutlass.cute as cute

        @cute.kernel
        def shift(data: cute.Tensor):
            thread = cute.arch.thread_idx()[0]
            layout = cute.make_layout(self.size // 4)
            shared = cutlass.memory.SmemAllocator().allocate_tensor(cutlass.Float32, layout, 16)
            shared[thread] = data[thread]
            cute.arch.sync_threads()
            data[thread] = shared[thread ^ 1]

        @cute.jit
        def launch(data: cute.Tensor, steps: cutlass.Int32, stream):
            shift(data).launch(grid=1, block=32, stream=stream)

        return launch, fake_arguments()
