"""The GPU architectures that have kernels, and what those may use on each."""

import re
from typing import NamedTuple

HOPPER, BLACKWELL = "sm_90a", ("sm_100a", "sm_103a")
WARP_LEVEL = "sm_120a"  # its kernels use nothing that Hopper or a datacenter Blackwell lacks
_RESERVED = 1024  # bytes of shared memory that the driver keeps beside each block's


class Limits(NamedTuple):
    shared_bytes: int  # of one block
    vector_adds: bool  # whether one instruction adds several fp32 values to global memory

    def residents(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks share an SM."""
        by_memory = (self.shared_bytes + _RESERVED) // (shared_bytes + _RESERVED)
        return min(by_memory, 2**16 // (threads * -(-registers // 8) * 8))


LIMITS = {
    **dict.fromkeys(("sm_80", "sm_87"), Limits(163 * 1024, False)),
    **dict.fromkeys(("sm_86", "sm_89"), Limits(99 * 1024, False)),
    **dict.fromkeys((HOPPER, *BLACKWELL, "sm_110a"), Limits(227 * 1024, True)),
    **dict.fromkeys(("sm_120a", "sm_121a"), Limits(99 * 1024, True)),
    "sm_107a": Limits(99 * 1024, True),  # it has more, but these are the best tested tiles
}


def name_of(major: int, minor: int) -> str:
    """The compiler's name for a compute capability."""
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def parse(text: str) -> str | None:
    """The same for "sm_90", "9.0" and the like."""
    match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)a?", text)
    return name_of(int(match[1]), int(match[2])) if match else None


def unsupported(target: str) -> list[str]:
    if target in LIMITS:
        return []
    known = ", ".join(sorted((name.removesuffix("a") for name in LIMITS), key=lambda name: int(name[3:])))
    return [f"the kernels need one of the GPUs {known}, and this one is {target}"]


def can_run(target: str, arch: str) -> bool:
    """Whether a GPU has all that the kernels of `arch` use. A Hopper emulates tensor memory."""
    if target not in LIMITS or arch not in LIMITS or (arch == HOPPER and target != HOPPER):
        return False
    if arch in BLACKWELL:
        return target == HOPPER or target in BLACKWELL
    return all(needed <= present for needed, present in zip(LIMITS[arch], LIMITS[target], strict=True))
