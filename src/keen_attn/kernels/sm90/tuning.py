"""Which sweeps make up each pass on Hopper, and their tiles. Head sizes here are the padded ones.

The percentages compare a choice with its nearest alternative on an H200, on the shapes in `benchmarks/`.
"""

import dataclasses

from keen_attn.kernels.specs import MaskKind, Output, Sweep


def value_sweep(output: Output, head_dim: int, value_dim: int) -> Sweep:
    if max(head_dim, value_dim) <= 64:
        return Sweep((output,), 2, 128, (4, 4), (2, 1), held=(head_dim, 0), overlap=64, looks_ahead=True)
    if max(head_dim, value_dim) <= 128:
        return Sweep(
            (output,), 2, 128, (3, 3), held=(head_dim, 0), take_turns=True, overlap=64, looks_ahead=True
        )
    # 80 columns are the most that fit in shared memory twice over, beside the rows.
    return Sweep((output,), 2, 80, (2, 2), take_turns=True, overlap=80, looks_ahead=True)


def forward(head_dim: int, value_dim: int) -> tuple[tuple[Sweep, ...], Sweep | None]:
    """The sweeps, and any that replaces them on long sequences."""
    wide = value_sweep("out", head_dim, value_dim)
    if max(head_dim, value_dim) > 64:
        return (wide,), None
    # Small tiles waste less on ragged edges, and three blocks on an SM hide each other's starts.
    # That is 12% faster up to length 256, and 10% slower at 2,048.
    return (
        Sweep(("out",), 1, 64, (3, 3), (2, 1), held=(head_dim, 0), residents=3, producer_registers=32),
    ), wide


def backward(head_dim: int, value_dim: int) -> tuple[Sweep, ...]:
    """Sweeps with no atomics, which give the same bits on each run."""
    if max(head_dim, value_dim) > 128:
        # The registers hold one accumulator of this width. Holding 48 features in the rest gains 9%.
        held = (48, 0) if head_dim == 256 else (0, 0)
        return (
            value_sweep("dv", head_dim, value_dim),
            Sweep(("dk",), 2, 64, (2, 1), held=held, take_turns=True, overlap=64),
            Sweep(("dq",), 2, 64, (2, 1), held=held, take_turns=True, overlap=64),
        )
    if max(head_dim, value_dim) <= 64:
        # Against two warpgroups in a block, 18% faster up to length 256, and 4% at 2,048.
        return (
            Sweep(("dk", "dv"), 1, 64, (4, 4), (2, 2), looks_ahead=True, residents=2),
            Sweep(("dq",), 1, 64, (2, 2), (2, 2), residents=3, producer_registers=32),
        )
    held = (128, 128) if head_dim == value_dim == 128 else (0, 0)
    return (
        Sweep(("dk", "dv"), 2, 64, (3, 3), (2, 2), take_turns=True, overlap=32, looks_ahead=True),
        Sweep(("dq",), 2, 64, (4, 4), held=held, take_turns=True, overlap=64, looks_ahead=True),
    )


def fused_backward(head_dim: int, value_dim: int, mask: MaskKind) -> Sweep | None:
    """Five products in place of seven. On long sequences that pays for clearing and rounding an fp32 `dq`."""
    if max(head_dim, value_dim) <= 64:
        # Intervals need the producers' registers, whose spills then cost 3%.
        registers = 24 if mask == "intervals" else 40
        return Sweep(
            ("dq", "dk", "dv"),
            2,
            128,
            (2, 2),
            (2, 2),
            take_turns=True,
            overlap=32,
            producer_registers=registers,
        )
    if head_dim == 128 and value_dim <= 128:
        return Sweep(("dq", "dk", "dv"), 2, 64, (2, 2), (2, 1), take_turns=True, overlap=32)
    return None


def centered_backward(head_dim: int, value_dim: int) -> tuple[Sweep, ...]:
    """Softmax's sweeps. Those by queries come first, and accumulate the mean key beside `dq`."""
    if max(head_dim, value_dim) > 128:
        slices = ((first, min(head_dim, 128)) for first in range(0, head_dim, 128))
        return (
            *(Sweep(("dq",), 2, 64, (2, 1), take_turns=True, overlap=32, features=x) for x in slices),
            Sweep(("dv",), 2, 64, (2, 2), take_turns=True, overlap=64, looks_ahead=True),
            Sweep(("dk",), 2, 64, (2, 1), take_turns=True, overlap=64),
        )
    both: tuple[tuple[Output, ...], ...] = ("dq",), ("dk", "dv")
    if max(head_dim, value_dim) <= 64:
        return tuple(Sweep(x, 1, 64, (4, 4), (2, 2), looks_ahead=True, residents=2) for x in both)
    return tuple(Sweep(x, 2, 64, (3, 3), (2, 1), take_turns=True, overlap=32, looks_ahead=True) for x in both)


def one_sweep(head_dim: int, value_dim: int, mask: MaskKind) -> Sweep | None:
    """Softmax's fused backward. Its notes take the shared memory of a second stage of rows."""
    sweep = fused_backward(head_dim, value_dim, mask)
    if sweep is None or head_dim > 64:
        return sweep and dataclasses.replace(sweep, row_stages=(1, 1))
    # These are the choices with which the assembler spills nothing.
    overlap = 32 if head_dim == value_dim else 0
    return dataclasses.replace(sweep, row_stages=(2, 1), overlap=overlap, producer_registers=24)
