"""Dropout's mask, which depends only on the seed and the position. The kernels make the same one."""

from torch import Tensor

_WORD = 2**32 - 1
_MULTIPLIER, _WEYL, _ROUNDS = 0xD256D193, 0x9E3779B9, 7


def _philox(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Philox-2x32 with a key of 0. Its words are held in int64, whose products wrap as unsigned ones do."""
    a, b = a & _WORD, b & _WORD
    for step in range(_ROUNDS):
        wide = a * _MULTIPLIER
        a, b = ((wide >> 32) ^ b ^ (step * _WEYL)) & _WORD, wide & _WORD
    return a, b


def kept(seed: Tensor, rate: int, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Whether each weight stays. One draw serves two queries and two keys, each pair 8 apart."""
    query, key = query.long(), key.long()
    s, t = _philox(batch.long() + seed[0], head.long() + seed[1])
    first, second = _philox(s + (query & ~8), t + (key & ~8))
    return (first.where(query & 8 == 0, second) >> 2 * (key & 8)) & 0xFFFF >= rate
