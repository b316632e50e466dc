"""The inputs of the serving benchmark. Each class draws a batch in shuffled pages, and calls keen-attn."""

import torch
from torch import Tensor

import keen_attn as ka

DEVICE, BACKEND = "cuda", "cute"
E4M3 = torch.float8_e4m3fn
LONGEST, TOPK, DSA_PAGE = 32768, 2048, 64

# Requests, new tokens each, cached tokens each (0: log-uniform up to `LONGEST`), heads, key heads, head size.
PAGED = [
    (1, 1, 32768, 32, 8, 128),
    (32, 1, 4096, 32, 8, 128),
    (128, 1, 1024, 32, 8, 128),
    (64, 1, 0, 32, 8, 128),
    (32, 4, 4096, 32, 8, 128),
    (32, 1, 4096, 64, 8, 64),
    (4, 2048, 8192, 32, 8, 128),
]
# The first four of those.
DENSE_MLA = [(32, 1, 4096, 16), (32, 1, 4096, 128)]
SPARSE = [(1, 1, 32768, 64), (16, 1, 32768, 64), (64, 2, 32768, 64), (128, 2, 32768, 128)]
SPARSE += [(1, 1, 32768, 8), (64, 2, 32768, 8), (64, 2, 32768, 16), (64, 2, 32768, 32)]
INDEXER = [(1, 1, 131072, 64), (16, 1, 32768, 64), (64, 2, 32768, 32), (128, 1, 8192, 64)]


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).to(dtype)


def _table(requests: int, pages: int) -> Tensor:
    return torch.randperm(requests * pages, device=DEVICE).view(requests, pages).int()


def _fp8_cache(pages: int, size: int, width: int) -> Tensor:
    cache = torch.zeros(pages, DSA_PAGE, 1, size, dtype=torch.uint8, device=DEVICE)
    for slots in torch.arange(pages * DSA_PAGE, device=DEVICE).split(2**18):
        ka.write_cache(cache, slots, _normal(len(slots), width))
    return cache


class Paged:
    """Causal softmax attention. The cache's dtype holds the queries exactly, for a rival that needs that."""

    page_size = 16

    def __init__(
        self, requests: int, new: int, cached: int, heads: int, key_heads: int, dim: int, dtype: torch.dtype
    ) -> None:
        spread = LONGEST ** torch.rand(requests, generator=torch.Generator().manual_seed(0))
        self.lengths = (torch.full((requests,), cached) if cached else spread).int().to(DEVICE)
        self.table = _table(requests, (cached or LONGEST) // self.page_size)
        self.offsets = torch.arange(requests + 1, dtype=torch.int32, device=DEVICE) * new
        self.q = _normal(requests, new, heads, dim, dtype=dtype).bfloat16()
        self.k = _normal(self.table.numel(), self.page_size, key_heads, dim, dtype=dtype)
        self.v = self.values()

    def values(self) -> Tensor:
        return _normal(*self.k.shape, dtype=self.k.dtype)

    def read_bytes(self) -> int:
        return 2 * int(self.lengths.sum()) * self.k[0, 0].nbytes

    def __call__(self) -> Tensor:
        operands = self.q.flatten(0, 1), self.k, self.v, self.offsets, self.lengths, self.table
        return ka.attention_paged(*operands, causal=True, backend=BACKEND).unflatten(0, self.q.shape[:2])


class DenseMla(Paged):
    page_size = DSA_PAGE

    def __init__(self, requests: int, new: int, cached: int, heads: int) -> None:
        super().__init__(requests, new, cached, heads, 1, 576, torch.bfloat16)

    def values(self) -> Tensor:
        return self.k[..., :512]

    def read_bytes(self) -> int:
        return super().read_bytes() // 2


class Sparse:
    """Each query has `TOPK` random keys of its request, in ascending order."""

    def __init__(self, requests: int, new: int, cached: int, heads: int, size: int = 656) -> None:
        width = 576 if size == 656 else 512
        self.q = _normal(requests, new, heads, width)
        self.cache = _fp8_cache(requests * cached // DSA_PAGE, size, width)
        ids = torch.rand(requests, new, cached, device=DEVICE).topk(TOPK).indices.sort().values
        self.slots = (ids + cached * torch.arange(requests, device=DEVICE)[:, None, None]).int()

    def read_bytes(self) -> int:
        return self.slots.numel() * self.cache.shape[3]

    def __call__(self) -> Tensor:
        operands = self.q.flatten(0, 1), self.cache, self.slots.flatten(0, 1)
        out, _ = ka.sparse_mla_paged(*operands, scale=self.q.shape[3] ** -0.5, backend=BACKEND)
        return out.unflatten(0, self.q.shape[:2])


class Indexer:
    def __init__(self, requests: int, new: int, cached: int, heads: int) -> None:
        self.table = _table(requests, cached // DSA_PAGE)
        self.cache = _fp8_cache(self.table.numel(), 132, 128)
        self.q = _normal(requests, new, heads, 128, dtype=E4M3)
        self.weights = _normal(requests, new, heads, dtype=torch.float32)
        self.lengths = torch.full((requests, new), cached, dtype=torch.int32, device=DEVICE)

    def read_bytes(self) -> int:
        return self.cache.nbytes

    def slots_of(self, positions: Tensor) -> Tensor:
        """For `[requests * new, topk]` positions."""
        positions = positions.view(len(self.table), -1)
        slots = self.table.gather(1, positions // DSA_PAGE) * DSA_PAGE + positions % DSA_PAGE
        return slots.view(*self.lengths.shape, -1)

    def __call__(self) -> Tensor:
        operands = self.q, self.cache, self.weights, self.lengths, self.table
        return ka.dsa_topk_paged(*operands, TOPK, backend=BACKEND)
