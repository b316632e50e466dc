"""What a model's layers receive in place of an `[Sq, Sk]` mask. It takes memory linear in length."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from keen_attn.errors import UnsupportedError
from keen_attn.ops.arguments import check_offset_pair
from keen_attn.ops.metadata import check_rising, checks_requested
from keen_attn.ops.modes import needs_operator
from keen_attn.ops.ranges import causal_ranges

_NO_TENSOR = (
    'this model computes with its attention mask, and attn_implementation="keen" builds none. '
    "Call use_sparse_kernels on a DSA model with latent attention, and load any other with "
    'attn_implementation="sdpa" or "eager"'
)


@dataclass(frozen=True)
class Visibility:
    """A key is seen when every field allows it. `causal` and `window` are those of `ka.attention`."""

    causal: bool = False
    window: tuple[int, int] | None = None
    bounds: Tensor | None = None  # [B or 1, Sq, 2]: a row's first key, and one past its last
    valid: Tensor | None = None  # bool [B, Sk]: False at padding
    chunk: int | None = None  # `bounds` are causal within chunks of this size, counted from the first token
    placed: bool = False  # whether the documents in `position_ids` have been looked for
    keys: int | None = None  # how many the model made it for

    ndim = 4  # transformers leaves a mask of this rank alone

    def to(self, device: Any, non_blocking: bool = False) -> "Visibility":
        if isinstance(device, torch.dtype):
            raise UnsupportedError(_NO_TENSOR)
        bounds = None if self.bounds is None else self.bounds.to(device, non_blocking=non_blocking)
        valid = None if self.valid is None else self.valid.to(device, non_blocking=non_blocking)
        return self._with(bounds, valid)

    def _with(self, bounds: Tensor | None, valid: Tensor | None) -> "Visibility":
        """PyTorch 2.11 cannot compile `dataclasses.replace` here."""
        return Visibility(self.causal, self.window, bounds, valid, self.chunk, self.placed, self.keys)

    def contiguous(self) -> "Visibility":
        """Some releases call this on the masks that `generate` makes for a static cache."""
        return self

    def check_keys(self, keys: int) -> None:
        """A layer that adds keys of its own would also have extended a tensor, to say who sees them."""
        if self.keys is not None and self.keys != keys and (self.window or self.bounds is not None):
            raise UnsupportedError(f"a layer has {keys} keys and a mask for {self.keys}, so {_NO_TENSOR}")

    def ranges(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """Every field but `valid` as one `bounds`, clipped to the keys."""
        bounds = band(
            torch.arange(keys - queries, keys, device=device), keys, self.causal, self.window
        ).clamp(0, keys)
        return bounds if self.bounds is None else intersect(bounds, self.bounds).clamp(0, keys)

    def dense(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """The bool mask `[B or 1, 1, Sq, Sk]`."""
        bounds, columns = self.ranges(queries, keys, device), torch.arange(keys, device=device)
        seen = (bounds[..., :1] <= columns) & (columns < bounds[..., 1:])
        return (seen if self.valid is None else seen & self.valid[:, None])[:, None]

    def within(self, cu_q: Tensor, cu_k: Tensor | None, batch: int, queries: int, keys: int) -> "Visibility":
        """Keep each query to its own document of a flattened batch."""
        check_flattened(batch, queries, keys)
        count, cu_k = check_offset_pair(cu_q, cu_k, cu_q.device)
        if not needs_operator(cu_q, cu_k) and (cu_q.is_cpu or checks_requested(cu_q)):
            check_rising("cu_seq_lens_q", cu_q, queries, "tokens")
            check_rising("cu_seq_lens_k", cu_k, keys, "tokens")
        # On a GPU nothing has been checked. A token among bad offsets gets an empty range, and sees no key.
        starts, ends = causal_ranges(cu_q, queries)
        # No two documents that have tokens share a start, unless both lie among bad offsets.
        openings, order = torch.where(F.pad(cu_q[:-1] < cu_q[1:], (0, 1)), cu_q, -1).sort()
        document = order[torch.searchsorted(openings, starts.to(cu_q.dtype)).clamp(max=count)]
        first, end = (cu_k[x].long() for x in (document, (document + 1).clamp(max=count)))
        sound = starts < ends
        if cu_k is not cu_q:
            last = end.clamp(1, keys) - 1
            starts, ends = (x[last] for x in causal_ranges(cu_k, keys))
            sound &= (starts == first) & (starts < ends)
        return self.confined(torch.stack([first, torch.where(sound, end, first)], -1)[None])

    def confined(self, documents: Tensor) -> "Visibility":
        """Keep each query within the bounds of its document, where its chunks start anew."""
        if self.bounds is None:
            return self._with(documents, self.valid)
        bounds, documents = self.bounds, documents.to(self.bounds.device)
        if self.chunk is not None:
            first, own = documents[..., 0], bounds[..., 1] - 1
            starts = torch.where(first > 0, own - (own - first) % self.chunk, bounds[..., 0])
            bounds = torch.stack([starts, own.expand_as(starts) + 1], -1)
        return self._with(intersect(bounds, documents), self.valid)

    def __getitem__(self, index: object) -> "Visibility":
        """Only `[:, :, -n:, :]`, the last queries. They still line up with the last keys."""
        parts: Any = index if isinstance(index, tuple) and len(index) == 4 else (None,)
        for axis, part in enumerate(parts):
            if not isinstance(part, slice) or part.stop is not None or part.step is not None:
                raise UnsupportedError(_NO_TENSOR)
            if part.start is not None and (axis != 2 or part.start > 0):
                raise UnsupportedError(_NO_TENSOR)
        return self if self.bounds is None else self._with(self.bounds[:, parts[2]], self.valid)

    def __add__(self, other: object) -> NoReturn:
        raise UnsupportedError(_NO_TENSOR)

    __radd__ = __and__ = __rand__ = __mul__ = __rmul__ = __rsub__ = __truediv__ = __add__

    @property
    def shape(self) -> NoReturn:
        raise AttributeError(_NO_TENSOR)

    dtype = size = shape


def check_flattened(batch: int, queries: int, keys: int) -> None:
    if batch != 1 or queries != keys:
        raise UnsupportedError(
            "cu_seq_lens_q needs a batch of 1 and as many keys as queries, "
            f"got a batch of {batch} with {queries} queries and {keys} keys"
        )


def band(positions: Tensor, keys: int, causal: bool, window: tuple[int, int] | None) -> Tensor:
    """The bounds `[1, Sq, 2]` of queries that stand at these positions among the keys."""
    starts = torch.zeros_like(positions) if window is None else positions - window[0]
    if causal:
        ends = positions + 1
    else:
        ends = torch.full_like(positions, keys) if window is None else positions + window[1] + 1
    return torch.stack([starts, ends], -1)[None]


def intersect(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([torch.maximum(a[..., 0], b[..., 0]), torch.minimum(a[..., 1], b[..., 1])], -1)


def without_padding(bounds: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Move the padding behind the other keys, so that a range of keys holds none, wherever it stood.

    Returns the clipped `bounds` in the new order, and `[B, Sk]`: the old place of each key.
    """
    before = F.pad(valid.cumsum(1), (1, 0))
    moved = before.gather(1, bounds.flatten(1).expand(valid.shape[0], -1))
    return moved.unflatten(1, (-1, 2)), (~valid).to(torch.uint8).argsort(dim=1, stable=True)
