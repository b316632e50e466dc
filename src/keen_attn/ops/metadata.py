"""Checks of metadata values. They read tensors on the host, so a kernel call runs them only on request."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from keen_attn.eager.fp8_cache import slot_count
from keen_attn.eager.pages import entries_of, seen_keys
from keen_attn.masks import FlatMask
from keen_attn.runtime.streams import is_capturing

# `os.environ.get` of an unset name raises and catches twice, which costs a microsecond of every call.
# This is the live dictionary behind it.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_NAME, _ON = os.environ.encodekey("KEEN_ATTN_CHECK"), os.environ.encodevalue("1")


def checks_enabled() -> bool:
    return _ENVIRONMENT.get(_NAME) == _ON


def checks_requested(x: Tensor) -> bool:
    """Whether a kernel call on `x` should check values first: `KEEN_ATTN_CHECK=1`, outside a capture."""
    return checks_enabled() and not is_capturing(x.device)


def check_packed(cu_q: Tensor, cu_k: Tensor, mask: FlatMask, q_rows: int, k_rows: int) -> None:
    """Check the offsets and mask counts of a packed call."""
    check_rising("cu_seqlens_q", cu_q, q_rows, "rows of q")
    name = "cu_seqlens_k (here cu_seqlens_q)" if cu_k is cu_q else "cu_seqlens_k"
    _targets(mask, check_rising(name, cu_k, k_rows, "rows of k").diff())


def check_longest(cu_q: Tensor, cu_k: Tensor, longest: Sequence[int]) -> None:
    """Check that a packed call's bias covers its sequences."""
    for offsets, most, unit in zip((cu_q, cu_k), longest, ("queries", "keys"), strict=True):
        if most >= 0 and (b := _first(offsets.diff() > most)) is not None:
            raise ValueError(
                f"bias must cover the {int(offsets.diff()[b])} {unit} of sequence {b}, got a size of {most}"
            )


def check_padded(mask: FlatMask, batch: int, keys: int) -> None:
    """Check the mask counts of a call on `batch` sequences of `keys` keys each."""
    if mask.targets:
        _targets(mask, torch.full((batch,), keys, device="cpu"))


def check_paged(
    cu_q: Tensor,
    cu_k: Tensor,
    page_ids: Tensor,
    page_indptr: Tensor,
    mask: FlatMask,
    q_rows: int,
    kv_cache: Tensor,
    beside: bool,
) -> None:
    """Check a paged call. `beside` says that the targets' keys are outside the cache."""
    pages, _, page_size = kv_cache.shape[:3]
    len_q = check_rising("cu_seqlens_q", cu_q, q_rows, "rows of q").diff()
    len_k = check_rising("cu_seqlens_k", cu_k).diff()
    indptr = check_rising("page_indptr", page_indptr, len(page_ids), "entries of page_ids")
    targets = _targets(mask, len_k)
    if beside and (b := _first((targets > len_q) & (len_q > 0))) is not None:
        raise ValueError(
            f"mask.num_targets must not exceed a sequence's rows in k and v, got {int(targets[b])} "
            f"for the {int(len_q[b])} rows of sequence {b}"
        )
    cached = len_k - targets if beside else len_k
    needed, listed = -(-cached // page_size), indptr.diff()
    if (b := _first(needed > listed)) is not None:
        raise ValueError(
            f"page_indptr must give sequence {b} {int(needed[b])} pages for its {int(cached[b])} "
            f"cached keys, got {int(listed[b])}"
        )
    # Only entries that hold keys count: a table may be padded with anything.
    skipped = indptr[:-1] - (needed.cumsum(0) - needed)
    entries = torch.arange(int(needed.sum()), device="cpu") + skipped.repeat_interleave(needed)
    ids = page_ids.cpu()[entries]
    if (i := _first((ids < 0) | (ids >= pages))) is not None:
        raise ValueError(
            f"page_ids must name pages of kv_cache, in [0, {pages}), got {int(ids[i])} "
            f"at index {int(entries[i])}"
        )


def check_requests(
    cu_q: Tensor, seqlens_k: Tensor, block_table: Tensor | None, left: int, q_rows: int, cache: Tensor
) -> None:
    """Check a call of `attention_paged`. A request without queries reads nothing, so may hold anything."""
    len_q = check_rising("cu_seqlens_q", cu_q, q_rows, "rows of q").diff()
    check_block_table(*seen_keys(len_q, seqlens_k.cpu(), left), block_table, cache)


def check_block_table(starts: Tensor, ends: Tensor, block_table: Tensor | None, cache: Tensor) -> None:
    """Check that each request has its keys from `starts` up to `ends`, which are int64 and on the host."""
    pages, page_size = cache.shape[:2]
    if (b := _first(ends < 0)) is not None:
        raise ValueError(f"seqlens_k must not be negative, got {int(ends[b])} for sequence {b}")
    room = page_size * (1 if block_table is None else block_table.shape[1])
    if (b := _first(ends > room)) is not None:
        holder = "a page holds" if block_table is None else "the pages in a row of block_table hold"
        raise ValueError(
            f"seqlens_k must not exceed the {room} keys that {holder}, got {int(ends[b])} for sequence {b}"
        )
    if block_table is not None:
        sequences, columns = entries_of(starts // page_size, -(-ends // page_size))
        ids = block_table.cpu()[sequences, columns]
        if (i := _first((ids < 0) | (ids >= pages))) is not None:
            raise ValueError(
                f"block_table must name pages of the cache, in [0, {pages}), got {int(ids[i])} "
                f"at [{int(sequences[i])}, {int(columns[i])}]"
            )


def check_slots(slots: Tensor, cache: Tensor) -> None:
    """Check slots that are to be written."""
    count, slots = slot_count(cache), slots.to("cpu", torch.int64)
    if (i := _first((slots < -1) | (slots >= count))) is not None:
        raise ValueError(
            f"slots must be -1 or in the cache, in [0, {count}), got {int(slots[i])} at index {i}"
        )


def _first(wrong: Tensor) -> int | None:
    return int(wrong.nonzero()[0]) if wrong.any() else None


def check_rising(name: str, offsets: Tensor, end: int | None = None, unit: str = "") -> Tensor:
    """Check that offsets start at 0 or later, never fall and do not pass `end`. Return them on the host."""
    offsets = offsets.to("cpu", torch.int64)
    if offsets[0] < 0:
        raise ValueError(f"{name} must not be negative, got {int(offsets[0])} at index 0")
    if (i := _first(offsets[1:] < offsets[:-1])) is not None:
        raise ValueError(
            f"{name} must not fall, got {int(offsets[i])} then {int(offsets[i + 1])} at index {i + 1}"
        )
    if end is not None and int(offsets[-1]) > end:
        raise ValueError(f"{name} must end within the {end} {unit}, got {int(offsets[-1])}")
    return offsets


def _counts(name: str, counts: Tensor | int, len_k: Tensor) -> Tensor:
    counts = torch.as_tensor(counts, dtype=torch.int64, device="cpu").expand_as(len_k)
    if (b := _first(counts < 0)) is not None:
        raise ValueError(f"{name} must not be negative, got {int(counts[b])} for sequence {b}")
    return counts * (len_k > 0)  # an empty sequence is ordinary, even when one int counts for the batch


def _targets(mask: FlatMask, len_k: Tensor) -> Tensor:
    """Check the counts of a `Targets` mask, and return each sequence's number of targets."""
    targets = _counts("mask.num_targets", mask.num_targets, len_k)
    contexts = _counts("mask.num_contexts", mask.num_contexts, len_k)
    if (b := _first(contexts > len_k - targets)) is not None:
        raise ValueError(
            f"mask.num_contexts + mask.num_targets must not exceed a sequence's keys, got "
            f"{int(contexts[b])} + {int(targets[b])} for the {int(len_k[b])} keys of sequence {b}"
        )
    return targets
