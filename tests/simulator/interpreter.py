"""Running one parsed kernel in the native interpreter."""

import ctypes
import functools
import math
import re
import struct
import tempfile
from collections import Counter
from ctypes import c_bool, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field

import numpy as np

from simulator import building
from simulator.errors import SimulationError
from simulator.ptx import Instruction

# The most that a block may have, in KiB.
_SHARED_LIMITS = {80: 163, 86: 99, 87: 163, 89: 99, 120: 99, 121: 99}
_SHARED_LIMITS |= dict.fromkeys((90, 100, 103, 107, 110), 227)
_GRID_LIMITS = 2**31 - 1, 65535, 65535
_WAIT = re.compile(r"wait(_group|_all|::)|try_wait|^bar(rier)?(\.cta)?\.sync|tcgen05\.fence|fence\.proxy")
_OPERAND = struct.Struct("IIIq")


def shared_limit(target):
    return _SHARED_LIMITS[int(target.removeprefix("sm_").rstrip("af"))] * 1024


@dataclass
class Settings:
    sm_count: int = 3
    races: bool = True  # whether to look for them
    seed: int = 0  # of the order of blocks and warps. Each launch takes the next one
    budget: int = 10**9  # of a block's warp instructions, past which it counts as endless
    dropped: Instruction | None = None  # a wait or fence of an earlier launch, which then has no effect


@dataclass(frozen=True)
class Launch:
    """What one launch did. Instructions count once for each warp that runs them."""

    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    instructions: list = field(repr=False)
    counts: np.ndarray = field(repr=False)  # for each instruction: runs, wavefronts, and those from conflicts

    @property
    def opcodes(self):
        runs = Counter()
        for instruction, count in zip(self.instructions, self.counts[:, 0].tolist(), strict=True):
            runs[instruction.opcode] += count
        return +runs

    @property
    def waits(self):
        """The kernel's waits and fences, by their places among its instructions."""
        return [k for k, i in enumerate(self.instructions) if _WAIT.search(i.opcode)]

    @property
    def steps(self):
        return int(self.counts[:, 0].sum())

    @property
    def mma(self):
        return sum(count for opcode, count in self.opcodes.items() if opcode.startswith("mma"))

    @property
    def wavefronts(self):
        """Passes through the banks of shared memory."""
        return int(self.counts[:, 1].sum())

    @property
    def conflicts(self):
        """The wavefronts that bank conflicts add, by instruction."""
        places = self.counts[:, 2].nonzero()[0]
        return Counter({self.instructions[i].text: int(self.counts[i, 2]) for i in places})

    def __str__(self):
        return (
            f"{self.kernel}: {math.prod(self.grid)} blocks of {math.prod(self.block)} threads and "
            f"{self.shared_bytes} bytes, {self.steps} instructions, {self.mma} mma, "
            f"{self.wavefronts} wavefronts ({self.conflicts.total()} from conflicts)"
        )


class _Launch(ctypes.Structure):
    _fields_ = [
        *((name, c_uint32 * 3) for name in ("grid", "block")),
        *((name, c_uint32) for name in ("rows", "shared_bytes", "dynamic_bytes", "local_bytes")),
        *((name, c_uint32) for name in ("parameter_bytes", "sm_count", "finds_races", "seed")),
        *((name, c_uint32) for name in ("literal_count", "range_count")),
        ("dropped", c_int32),
        ("budget", c_uint64),
        *((name, c_void_p) for name in ("literals", "ranges", "parameters", "counts")),
    ]


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        library = ctypes.CDLL(building.interpreter(folder))
    library.new_program.restype, library.append.restype, library.run.restype = c_void_p, c_bool, c_char_p
    library.append.argtypes = c_void_p, c_char_p, c_char_p, c_char_p, c_uint32, c_uint32
    library.run.argtypes = c_void_p, c_void_p
    return library


class Program:
    """A kernel of `ptx.parse`, decoded. An unknown instruction is an error even if it would never run."""

    def __init__(self, kernel, target):
        self.kernel, self.target = kernel, target
        self.name = kernel.name.removeprefix("kernel_cutlass_")[:32]
        self._handle, unknown = _library().new_program(), {}
        for opcode, text, operands, results in kernel.instructions:
            packed = b"".join(_OPERAND.pack(*operand) for operand in operands)
            if not _library().append(
                self._handle, opcode.encode(), text.encode(), packed, len(operands), results
            ):
                unknown.setdefault(opcode, text)
        if unknown:
            raise SimulationError("\n    ".join([f"unknown instructions in {self.name}:", *unknown.values()]))

    def run(self, grid, block, dynamic_bytes, arguments, ranges, settings):
        """`arguments` has the address of each parameter, and `ranges` the bounds of global memory."""
        kernel, shared = self.kernel, self.kernel.sizes["shared"] + dynamic_bytes
        if shared > (limit := shared_limit(self.target)):
            raise SimulationError(
                f"{self.name} takes {shared} bytes of shared memory, over the {limit} allowed"
            )
        fits = all(0 < size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True))
        if not fits or not 0 < math.prod(block) <= 1024 or kernel.required_block not in (None, block):
            raise SimulationError(f"{self.name} cannot be launched with grid {grid} and block {block}")

        parameters = np.zeros(kernel.sizes["param"], np.uint8)
        for index, (start, size) in enumerate(kernel.parameters):
            ctypes.memmove(parameters.ctypes.data + start, arguments[index], size)
        literals = np.array([(row, value) for value, row in kernel.literals.items()], np.uint64)
        ranges, counts = np.array(ranges, np.uint64), np.zeros((len(kernel.instructions), 3), np.uint64)
        dropped = next((k for k, i in enumerate(kernel.instructions) if i is settings.dropped), -1)
        launch = _Launch(
            grid, block, kernel.rows, shared, dynamic_bytes, kernel.sizes["local"], len(parameters),
            settings.sm_count, settings.races, settings.seed, len(literals), len(ranges), dropped,
            settings.budget, *(array.ctypes.data for array in (literals, ranges, parameters, counts)),
        )  # fmt: skip
        settings.seed += 1
        if failure := _library().run(self._handle, ctypes.byref(launch)):
            raise SimulationError(f"{self.name}, {failure.decode()}")
        return Launch(self.name, grid, block, shared, kernel.instructions, counts)
