"""Arithmetic on the two rows of a tile that a thread has. `place` says how its scores are numbered."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32


def pair(dtype: Any = Float32) -> cute.Tensor:
    """A register for each of the thread's rows."""
    registers = cute.make_rmem_tensor(2, dtype)
    registers.fill(0)
    return registers


def half_of(i: int) -> int:
    return i // 2 % 2


def across_row(combine: Callable[[Any, Any], Any], x: Any) -> Any:
    for distance in (1, 2):
        x = combine(x, cute.arch.shuffle_sync_bfly(x, distance))
    return x


def any_set(shifts: Sequence[Float32 | Int32]) -> Boolean:
    return cute.arch.vote_any_sync(functools.reduce(operator.or_, (x.bitcast(Int32) for x in shifts)) != 0)


@cute.jit
def by_rows_if(condition: Boolean, operation: Any, acc: cute.Tensor, own: list[Float32]) -> None:
    if condition:
        by_rows(operation, acc, own)


def by_rows(operation: Callable[..., Any], acc: cute.Tensor, own: list[Float32]) -> None:
    for i in range(cute.size(acc)):
        acc[i] = operation(acc[i], own[half_of(i)])
