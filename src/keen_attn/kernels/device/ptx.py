"""Single instructions on plain integers. Shared addresses are Int32 and global ones Int64, both in bytes."""

import re
from collections.abc import Sequence
from typing import Any, Literal

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

Space = Literal["shared", "shared::cluster", "global"]


def asm(code: str, *inputs: Any, returns: Sequence[Any] = (), when: Boolean | None = None) -> Any:
    """Inline PTX in which `%0`, `%1`, ... name the results and then the inputs, as in CUDA C++."""
    if when is not None:
        # A register that is not always written would count as live from the kernel's start.
        zeros = "".join(f"mov.b{dtype.width} %{i}, 0; " for i, dtype in enumerate(returns))
        code = f"{{ .reg .pred go; setp.ne.b32 go, %{len(returns) + len(inputs)}, 0; {zeros}@go {code} }}"
        inputs = (*inputs, Int32(when))

    def operand(match: re.Match[str]) -> str:
        index = int(match[1])
        return f"{{$w{index}}}" if index < len(returns) else f"{{$r{index - len(returns)}}}"

    used = set(map(int, re.findall(r"%(\d+)", code)))
    assert used == set(range(len(used))), "after an unused operand, the DSL gives the rest wrong registers"
    code = re.sub(r"%(\d+)", operand, code)
    return cute.arch.inline_ptx(code, write_only_types=list(returns), read_only_args=list(inputs))


def registers(first: int, count: int) -> str:
    """A vector operand, such as `{ %1, %2 }`."""
    return "{ " + ", ".join(f"%{first + i}" for i in range(count)) + " }"


def _vector(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def load(space: Space, address: Any, count: int = 1, dtype: Any = Int32) -> Any:
    """One 32-bit value, or a tuple of 2 or 4 that is aligned as a whole."""
    code = f"ld.{space}{_vector(count)}.b32 {registers(0, count)}, [%{count}];"
    return asm(code, address, returns=[dtype] * count)


def load_matrices(address: Int32, transposed: bool = False) -> list[Int32]:
    """For a warp: four 8 by 8 matrices from shared memory. Each lane names one row."""
    code = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {registers(0, 4)}, [%4];"
    return list(asm(code, address, returns=[Int32] * 4))


def load_id(address: Int64, exists: Boolean) -> Int32:
    """A word of global memory that no kernel is writing, or else -1."""
    code = "{ .reg .pred go; setp.ne.b32 go, %2, 0; mov.b32 %0, -1; @go ld.global.nc.b32 %0, [%1]; }"
    return asm(code, address, Int32(exists), returns=[Int32])


def store(space: Space, address: Any, *values: Any, when: Boolean | None = None) -> None:
    words = [value.bitcast(Int32) if isinstance(value, Float32) else Int32(value) for value in values]
    asm(f"st.{space}{_vector(len(words))}.b32 [%0], {registers(1, len(words))};", address, *words, when=when)


def fetch_add(space: Space, address: Any, value: Any, when: Boolean | None = None) -> Int32:
    """The value before the addition. It is 0 where `when` is false."""
    return asm(f"atom.{space}.add.s32 %0, [%1], %2;", address, Int32(value), returns=[Int32], when=when)


def take_ticket(counter: Int64, when: Boolean) -> Int32:
    """As `fetch_add` of 1, which the assembler would share out by a shuffle that waits for the answer."""
    return asm("atom.global.inc.u32 %0, [%1], 0x7FFFFFFF;", counter, returns=[Int32], when=when)


def raise_to(address: Int64, value: Int32, when: Boolean | None = None) -> None:
    """An atomic maximum in global memory."""
    asm("red.global.max.s32 [%0], %1;", address, Int32(value), when=when)


def at_barrier(operation: Literal["and", "or"], condition: Boolean, barrier: Any, threads: int) -> Boolean:
    """Whether the condition holds for all, or any, of the threads that meet there."""
    meet = f"bar.red.{operation}.pred p, %2, {threads}, p;"
    code = f"{{ .reg .pred p; setp.ne.b32 p, %1, 0; {meet} selp.b32 %0, 1, 0, p; }}"
    return asm(code, Int32(condition), Int32(barrier), returns=[Int32]) != 0


def pack(dtype: Any, low: Float32, high: Float32) -> Int32:
    """Round two values to a 16-bit type, into one word."""
    kind = "bf16x2" if dtype is cutlass.BFloat16 else "f16x2"
    return asm(f"cvt.rn.{kind}.f32 %0, %2, %1;", low, high, returns=[Int32])


def unpack(dtype: Any, word: Int32) -> tuple[Float32, Float32]:
    code = "{ .reg .b16 a, b; mov.b32 { a, b }, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
    if dtype is cutlass.BFloat16:  # `cvt` would take twice as many instructions
        code = "shl.b32 %0, %2, 16; and.b32 %1, %2, 0xFFFF0000;"
    return asm(code, word, returns=[Float32] * 2)


def warp_product(
    dtype: Any, a: Sequence[Int32], b: Sequence[Int32], sums: Sequence[Float32]
) -> list[Float32]:
    """`sums + a @ b`, of 16 by 16 and 16 by 8 values."""
    kind = "bf16" if dtype is cutlass.BFloat16 else "f16"
    operands = ", ".join(registers(*span) for span in ((0, 4), (4, 4), (8, 2), (10, 4)))
    code = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"
    return list(asm(code, *a, *b, *sums, returns=[Float32] * 4))


def real(operation: str, *inputs: Any) -> Float32:
    """An fp32 instruction, such as "ex2.approx.ftz"."""
    operands = ", ".join(f"%{i}" for i in range(len(inputs) + 1))
    return asm(f"{operation}.f32 {operands};", *map(Float32, inputs), returns=[Float32])


def exp2(x: Float32) -> Float32:
    return real("ex2.approx.ftz", x)


def larger(a: Float32, b: Float32) -> Float32:
    """A NaN is ignored."""
    return real("max", a, b)


def add_in_pairs(terms: Sequence[Float32]) -> Float32:
    """Of a power of two of terms. Swapping the two sides of any pair leaves the bits as they are."""
    half = len(terms) // 2
    return add_in_pairs(terms[:half]) + add_in_pairs(terms[half:]) if half else terms[0]


def bits_between(low: Int32, high: Int32) -> Int32:
    """A word with the bits `[low, high)` set. Neither may be negative; both may pass 32."""
    from_low, from_high = (asm("shl.b32 %0, -1, %1;", x, returns=[Int32]) for x in (low, high))
    return from_low & ~from_high


def lowest_bit(word: Int32) -> Int32:
    return Int32(cute.arch.clz(cute.arch.brev(word)))


def sum_lanes(x: Float32, lanes: int = 32, nearest: int = 1) -> Float32:
    """The sum over every `nearest`-th lane in a group of that many. Both are powers of two."""
    for step in range(nearest.bit_length() - 1, lanes.bit_length() - 1):
        x += cute.arch.shuffle_sync_bfly(x, 1 << step)
    return x


def running_sum(value: Int32, own_lane: Int32 | None = None) -> Int32:
    """The sum over the warp's lanes up to and including this one."""
    own = lane() if own_lane is None else own_lane
    for step in (1, 2, 4, 8, 16):
        value += select(own >= step, cute.arch.shuffle_sync(value, (own - step) & 31), 0)
    return value


def shuffle_wide(value: Int64, source_lane: Int32) -> Int64:
    halves = asm("mov.b64 { %0, %1 }, %2;", value, returns=[Int32] * 2)
    moved = (cute.arch.shuffle_sync(half, source_lane) for half in halves)
    return asm("mov.b64 %0, { %1, %2 };", *moved, returns=[Int64])


def select(condition: Boolean, yes: Any, no: Any, dtype: Any = Int32) -> Any:
    return dtype(cutlass.select_(condition, dtype(yes), dtype(no)))


def idle() -> None:
    pass


@cute.jit
def choose(condition: Boolean, yes: cutlass.Constexpr[Any], no: cutlass.Constexpr[Any] = idle) -> None:
    """A branch to one of two functions, for code that the DSL does not rewrite."""
    if condition:
        yes()
    else:
        no()


def least(a: Any, b: Any) -> Int32:
    return Int32(cutlass.min(Int32(a), Int32(b)))


def most(a: Any, b: Any) -> Int32:
    return Int32(cutlass.max(Int32(a), Int32(b)))


def clamp(value: Any, low: Any, high: Any) -> Int32:
    return least(most(value, low), high)


def saturate(value: Int64) -> Int32:
    return asm("cvt.sat.s32.s64 %0, %1;", value, returns=[Int32])


def divide(a: Any, b: Any) -> Int32:
    """`a // b` where neither is negative, without the sign fix-ups of a floor division."""
    return Int32(cutlass.Uint32(a) // cutlass.Uint32(b))


def ceil_divide(a: Any, b: Any) -> Int32:
    return divide(a + b - 1, b)


def wide(a: Any, b: Any) -> Int64:
    """A 64-bit product."""
    return Int64(a) * Int64(b)


def thread() -> Int32:
    return Int32(cute.arch.thread_idx()[0])


def block() -> Int32:
    return Int32(cute.arch.block_idx()[0])


def slice_index() -> Int32:
    """See `Tiling.slices`."""
    return Int32(cute.arch.block_idx()[1])


def lane() -> Int32:
    return thread() & 31


def await_predecessor(chains: bool) -> None:
    """Wait for the kernel before, if this one `chains`: if it was allowed to start early."""
    if chains:
        cute.arch.griddepcontrol_wait()


def admit_successor(chains: bool) -> None:
    """Let the next kernel start, if it `chains`."""
    if chains:
        cute.arch.griddepcontrol_launch_dependents()


def shared_base() -> Int32:
    """The start of the block's dynamic shared memory, aligned for swizzled tiles."""
    return Int32(cute.arch.get_dyn_smem(cutlass.Int8, alignment=1024).toint())


def lone_shared_base() -> Int32:
    """The same for a block outside any cluster, as a constant: the start follows the system's 1 KiB.

    At each use of the other, the assembler reads the block's rank anew, and the first product waits for that.
    """
    asm("trap;", when=shared_base() != 1024)
    return asm("mov.b32 %0, 1024;", returns=[Int32])
