"""FlashAttention's step over a cache: turn the new tokens, append them, and attend.

Where metadata may not be read, a sequence with bad counts stores nothing, and the operator is given a length
of -1 for it. That makes its rows NaN, and is reported.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keen_attn.compat._flash import PADDED_Q, Results, Scores, flag
from keen_attn.compat._flash_pages import Cache
from keen_attn.compat._flash_rotary import Rotary
from keen_attn.compat._shared import UNMASKED, first_wrong, may_read, places_in
from keen_attn.eager.pages import seen_keys
from keen_attn.ops.arguments import (
    FLOATS,
    INTEGERS,
    LONGEST,
    check_int,
    check_offsets,
    check_shaped,
    check_tensor,
)
from keen_attn.ops.metadata import check_rising
from keen_attn.ops.modes import needs_operator
from keen_attn.ops.operands import K_AXES, Q_AXES, check_heads
from keen_attn.ops.paged import attention_paged
from keen_attn.ops.sdpa_arguments import OperandValueError


class Tokens(NamedTuple):
    """Packed rows."""

    rows: Tensor
    offsets: Tensor
    each: int | None  # the length of every sequence, if they came padded

    @property
    def batch(self) -> int:
        return self.offsets.shape[0] - 1

    def places(self) -> tuple[Tensor, Tensor, Tensor]:
        return places_in(self.offsets, self.rows.shape[0])


def queries_of(q: Tensor, cu_seqlens_q: Tensor | None) -> Tokens:
    check_tensor("q", q, PADDED_Q if cu_seqlens_q is None else Q_AXES, FLOATS)
    return _tokens(q, "cu_seqlens_q", cu_seqlens_q, None)


def _tokens(x: Tensor, name: str, offsets: Tensor | None, batch: int | None) -> Tokens:
    if offsets is None:
        steps = torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device)
        return Tokens(x.flatten(0, 1), steps * x.shape[1], x.shape[1])
    check_offsets(name, offsets, x.device, batch)
    if may_read(offsets):
        check_rising(name, offsets, x.shape[0], "rows that it divides")
    return Tokens(x, offsets, None)


def new_tokens(
    k: Tensor | None, v: Tensor | None, offsets: Tensor | None, cache: Cache, batch: int
) -> tuple[Tokens, Tensor] | None:
    """The keys to append, and their values."""
    if k is None and v is None:
        return None
    if k is None or v is None:
        raise ValueError("k and v go together, got None for one")
    axes = ("B", "Snew", "Hk", "D") if offsets is None else K_AXES
    shape = check_tensor("k", k, axes, FLOATS)
    leading = (batch, shape[1]) if offsets is None else (shape[0],)
    check_shaped("k", k, axes, (*leading, *cache.k.shape[2:]), cache.k)
    check_shaped("v", v, (*axes[:-1], "Dv"), (*leading, *cache.v.shape[2:]), cache.v)
    return _tokens(k, "cu_seqlens_k_new", offsets, batch), v.flatten(0, -3)


def step(
    queries: Tokens,
    cache: Cache,
    new: tuple[Tokens, Tensor] | None,
    cache_seqlens: Tensor | int | None,
    leftpad: Tensor | None,
    rotary: Rotary | None,
    scores: Scores,
    num_splits: int,
    return_lse: bool,
    qv: Tensor | None = None,
) -> Results:
    """`qv` is packed as the queries are."""
    q, batch = queries.rows, queries.batch
    check_heads("k_cache", q.shape[1], q.shape[2], cache.k.shape[2], cache.k.shape[3])
    if cache_seqlens is None and new is not None:
        raise ValueError("k and v need cache_seqlens, which says where to append them, got None")
    held = _held(cache.room if cache_seqlens is None else cache_seqlens, q, batch)
    as_held = new is None and leftpad is None and not may_read(held)
    lengths = held if as_held else _lengths(held, new, leftpad, cache)
    if rotary is not None and new is not None and batch > 0:
        moves = flag("causal", scores.causal) or scores.window() != UNMASKED
        q, new, missed = _turned(rotary, held, queries, new, moves)
        lengths = lengths.masked_fill(missed, -1)
    keywords = scores.keywords(q, batch, lengths - queries.offsets.diff() if scores.needs_shifts() else 0)
    if cache.table is not None and may_read(cache.table):  # before any is written, or split for the operator
        cache.check_pages(*_positions_used(queries, held, lengths, leftpad, new is not None, scores))

    with torch.no_grad():
        if new is not None and batch > 0:
            sequences, places, inside = new[0].places()
            wanted = inside & (lengths[sequences] >= 0)
            cache.write(sequences, held[sequences] + places, wanted, new[0].rows, new[1])
        if qv is not None:
            q, joined = torch.cat([qv, q], 2), _side_by_side(cache.v, cache.k)
            cache = Cache(joined, joined[..., : qv.shape[2]], cache.table)
        k, v, table, *_ = cache.for_operator(batch, leftpad)
        if num_splits == 1:
            keywords["deterministic"] = True
        results = attention_paged(q, k, v, queries.offsets, lengths, table, return_lse=return_lse, **keywords)
    out, lse = results if return_lse else (results, None)
    if queries.each is not None:
        shape = batch, queries.each
        out, lse = out.unflatten(0, shape), None if lse is None else lse.unflatten(0, shape)
    return out, None if lse is None else lse.mT.contiguous()


def _held(counts: Tensor | int, q: Tensor, batch: int) -> Tensor:
    if not isinstance(counts, Tensor):
        return q.new_full((batch,), check_int("cache_seqlens", counts, 0), dtype=torch.int32)
    check_shaped("cache_seqlens", counts, ("B",), (batch,), q, INTEGERS)
    return counts


def _lengths(held: Tensor, new: tuple[Tokens, Tensor] | None, leftpad: Tensor | None, cache: Cache) -> Tensor:
    """How many keys each sequence attends over."""
    ends, wrong, room = held.long(), held < 0, cache.room
    if new is not None:
        rows, offsets, each = new[0]
        ends = ends + (offsets.diff() if each is None else each)
        if each is None:
            wrong = wrong | (offsets[:-1] < 0) | (offsets[1:] > rows.shape[0])
            wrong = wrong | (offsets[1:] < offsets.cummax(0).values[1:])
    wrong = wrong | (ends > room)
    if (b := first_wrong(wrong)) is not None:
        raise OperandValueError(  # a RuntimeError too, which is what a caller of FlashAttention catches
            f"cache_seqlens must be from 0 to {room - int(ends[b] - held[b])}, to leave any new keys room "
            f"among the {room} that {cache.holder} holds for sequence {b}, got {int(held[b])}"
        )
    if leftpad is not None:
        check_shaped("cache_leftpad", leftpad, ("B",), held.shape, held, INTEGERS)
        outside = (leftpad < 0) | (leftpad > ends)
        if (b := first_wrong(outside)) is not None:
            raise ValueError(
                f"cache_leftpad must be from 0 to the {int(ends[b])} keys of sequence {b}, "
                f"got {int(leftpad[b])}"
            )
        ends, wrong = ends - leftpad, wrong | outside
    return ends.masked_fill(wrong, -1).int()


def _positions_used(
    queries: Tokens, held: Tensor, lengths: Tensor, leftpad: Tensor | None, appends: bool, scores: Scores
) -> tuple[Tensor, Tensor]:
    """The range of each sequence's positions that are read or written."""
    len_q, skipped = queries.offsets.diff(), 0 if leftpad is None else leftpad
    starts = seen_keys(len_q, lengths, min(scores.window()[0], LONGEST))[0] + skipped
    ends = lengths.long() + skipped
    starts = torch.where(len_q > 0, starts, ends)
    return torch.minimum(starts, held) if appends else starts, ends


def _turned(
    rotary: Rotary, held: Tensor, queries: Tokens, new: tuple[Tokens, Tensor], moves: bool
) -> tuple[Tensor, tuple[Tokens, Tensor], Tensor]:
    """The queries, the new tokens, and the sequences that the tables miss.

    Unless a mask `moves` with the query, all queries of a sequence stand at its first new position.
    """
    keys, starts, length = new[0], held if rotary.starts is None else rotary.starts, rotary.cos.shape[0]
    check_shaped("rotary_seqlens", starts, ("B",), held.shape, held, INTEGERS)
    counts = queries.offsets.diff()
    counts = torch.maximum(counts if moves else counts.clamp(max=1), keys.offsets.diff())
    missed = (counts > 0) & ((starts < 0) | (starts > length - counts))
    if (b := first_wrong(missed)) is not None:
        raise ValueError(
            f"rotary_cos must have a row for the {int(counts[b])} positions of sequence {b} from "
            f"{int(starts[b])} on, got {length} rows"
        )
    sequences, places, _ = queries.places()
    q = rotary.turn(queries.rows, starts[sequences] + places if moves else starts[sequences])
    sequences, places, _ = keys.places()
    k = rotary.turn(keys.rows, starts[sequences] + places)
    return q, (Tokens(k, keys.offsets, keys.each), new[1]), missed


def _side_by_side(left: Tensor, right: Tensor) -> Tensor:
    """The columns of both. An MLA cache holds them so already, and is then not copied."""
    if not is_compiling() and not needs_operator(left, right) and left.stride() == right.stride():
        follows = right.storage_offset() == left.storage_offset() + left.shape[3] * left.stride(3)
        if follows and left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr():
            return left.as_strided((*left.shape[:3], left.shape[3] + right.shape[3]), left.stride())
    return torch.cat([left, right], 3)
