"""From the function of indices with which transformers describes a mask, to a `Visibility`.

transformers composes that function of closures, which `torch.compile` cannot look into. So it is called on
one element, and known by the operations that it performs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

from keen_attn.integrations.transformers.packing import Placement, document_bounds
from keen_attn.integrations.transformers.visibility import Visibility, band, intersect

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# All that an intersection of these performs. A union, as of an image's tokens with the text, performs more.
#   causal          key <= query              bidirectional   query >= 0
#   its window      key > query - size        its window      abs(query - key) <= size
#   chunks and packed documents look up a tensor, and compare what they find
_LOOKUP = "__getitem__"
_KNOWN = (_LOOKUP, *"__and__ __eq__ __floordiv__ __get__ abs ge gt le new_ones sub to".split())


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def describe(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor | Placement = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Visibility | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Visibility | Tensor:
    """The mask interface of transformers. A mask that is no range of keys for each row is built in full."""
    if isinstance(attention_mask, Visibility):  # `generate` describes masks ahead of a model's forward
        return attention_mask
    placed, documents, masked = False, None, False
    if isinstance(q_offset, Placement):
        placed, (q_offset, numbers, masked) = True, q_offset
        if numbers is not None:
            documents = document_bounds(numbers.to(device), q_offset - kv_offset)
    operations = ["vmap"] if use_vmap else _operations(mask_function, device)
    causal = "ge" not in operations
    sliding = ("gt" if causal else "le") in operations
    if not all(name in _KNOWN for name in operations) or (sliding and local_size is None):
        full = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        if documents is None or masked:
            return full
        apart = Visibility(bounds=documents).dense(q_length, kv_length, documents.device)
        return apart if full is None else full & apart

    window = None
    if sliding and local_size is not None:
        window = (local_size - 1, 0) if causal else (local_size, local_size)
    valid = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if valid is not None:
        valid = valid[:, kv_offset : kv_offset + kv_length].expand(batch_size, -1)

    # A static cache has unused keys after the queries, and may keep their offset in a tensor.
    aligned = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    if _LOOKUP not in operations and (aligned or (not causal and window is None)):
        return Visibility(causal, window, documents, valid, None, placed, kv_length)
    positions = torch.arange(q_length, device=device) + (q_offset - kv_offset)
    bounds = band(positions, kv_length, causal, window)
    if _LOOKUP in operations:
        bounds = intersect(bounds, _segments(mask_function, batch_size, positions, kv_length, kv_offset))
    chunk = local_size if causal and "__floordiv__" in operations else None
    seen = Visibility(False, None, bounds, valid, chunk, placed, kv_length)
    return seen if documents is None else seen.confined(documents)


def _operations(mask_function: MaskFunction, device: torch.device | str) -> list[str]:
    if mask_function is masking_utils.causal_mask_function:
        return []
    zero, recorder = torch.zeros(1, dtype=torch.int64, device=device), _Recorder()
    with recorder:
        mask_function(zero, zero, zero, zero)
    return recorder.names


def _segments(mask_function: MaskFunction, batch: int, positions: Tensor, keys: int, offset: int) -> Tensor:
    """The bounds of each query's document or chunk. One begins at a token that cannot see the one before."""
    sequences = torch.arange(batch, device=positions.device)[:, None]
    tokens = torch.arange(keys, device=positions.device)[None] + offset
    joined = mask_function(sequences, tokens.new_zeros(1, 1), tokens, (tokens - 1).clamp(min=0))
    segments = (~joined).expand(batch, keys).cumsum(1)
    own = segments[:, positions.clamp(0, keys - 1)]
    return torch.stack([torch.searchsorted(segments, own), torch.searchsorted(segments, own, right=True)], -1)
