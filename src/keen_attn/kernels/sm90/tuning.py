"""Which sweeps make up each pass on Hopper, and their tiles. Head sizes here are the padded ones."""

from keen_attn.kernels.specs import Output, Sweep


def _value_sweep(output: Output, head_dim: int, value_dim: int) -> Sweep:
    if max(head_dim, value_dim) <= 64:
        return Sweep((output,), 2, 128, (4, 4), (2, 1), held=(head_dim, 0), overlap=64, looks_ahead=True)
    if max(head_dim, value_dim) <= 128:
        return Sweep(
            (output,), 2, 128, (3, 3), held=(head_dim, 0), take_turns=True, overlap=64, looks_ahead=True
        )
    return Sweep((output,), 2, 80, (2, 2), take_turns=True, overlap=80, looks_ahead=True)


def forward(head_dim: int, value_dim: int) -> tuple[Sweep, ...]:
    return (_value_sweep("out", head_dim, value_dim),)


def backward(head_dim: int, value_dim: int) -> tuple[Sweep, ...]:
    if max(head_dim, value_dim) > 128:
        return (
            _value_sweep("dv", head_dim, value_dim),
            Sweep(("dk",), 2, 64, (2, 1), take_turns=True, overlap=64),
            Sweep(("dq",), 2, 64, (2, 1), take_turns=True, overlap=64),
        )
    if max(head_dim, value_dim) <= 64:
        return tuple(
            Sweep(outputs, 2, 64, (4, 4), (2, 2), looks_ahead=True) for outputs in (("dk", "dv"), ("dq",))
        )
    held = (128, 128) if head_dim == value_dim == 128 else (0, 0)
    return (
        Sweep(("dk", "dv"), 2, 64, (3, 3), (2, 2), take_turns=True, overlap=32, looks_ahead=True),
        Sweep(("dq",), 2, 64, (4, 4), held=held, take_turns=True, overlap=64, looks_ahead=True),
    )


def fused_backward(head_dim: int, value_dim: int) -> Sweep | None:
    if max(head_dim, value_dim) <= 64:
        return Sweep(
            ("dq", "dk", "dv"), 2, 128, (2, 2), (2, 2), take_turns=True, overlap=32, producer_registers=24
        )
    if head_dim == 128 and value_dim <= 128:
        return Sweep(("dq", "dk", "dv"), 2, 64, (2, 2), (2, 1), take_turns=True, overlap=32)
    return None
