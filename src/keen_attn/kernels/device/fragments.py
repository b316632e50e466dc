"""Values as the tensor cores leave them in a warp's registers, which is the same in every GPU family.

Element `i` of an accumulator is in row `lane // 4 + 8 * (i // 2 % 2)` of the warp's 16, and in column
`8 * (i // 4) + 2 * (lane % 4) + i % 2`. A 16-bit operand has the same order, with two elements in a word.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from keen_attn.kernels.device import ptx


def write_row(address: Int64, room: Int32, dtype: Any, acc: cute.Tensor, half: int, scale: Float32) -> None:
    """Scale one of a thread's two rows to the address of its first eight features, with `room` from there."""
    for first in range(0, cute.size(acc) * 2, 32):
        pairs = range(first // 2 + half * 2, first // 2 + 16, 4)
        words = [ptx.pack(dtype, acc[i] * scale, acc[i + 1] * scale) for i in pairs if i < cute.size(acc)]
        words += words[: 4 - len(words)]  # past the last feature, so there is no room for them
        ptx.store("global", address + first * 2, *_transpose_quad(words, ptx.lane()), when=first < room)


def read_row(address: Int64, width: int) -> list[Int32]:
    """The reverse: the thread's word of each eight features."""
    loaded = [ptx.load("global", address + first * 2, 4) for first in range(0, width, 32)]
    return [word for words in loaded for word in _transpose_quad(list(words), ptx.lane())]


def read_operand(starts: list[Int64], width: int) -> list[Int32]:
    """A left operand, given where the thread's two rows start."""
    rows = [read_row(start + (ptx.lane() & 3) * 16, width) for start in starts]
    return [word for words in zip(*rows, strict=True) for word in words]


def _transpose_quad(words: list[Int32], lane: Int32) -> list[Int32]:
    """Word `i` of lane `j` becomes word `j` of lane `i`, within each four lanes."""
    for distance in (1, 2):
        upper = lane & distance != 0
        for i in (0, 3 - distance):
            low, high = words[i], words[i + distance]
            received = cute.arch.shuffle_sync_bfly(ptx.select(upper, low, high), distance)
            words[i], words[i + distance] = (
                ptx.select(upper, received, low),
                ptx.select(upper, high, received),
            )
    return words
