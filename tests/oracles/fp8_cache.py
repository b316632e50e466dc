"""The serving engines' FP8 caches, byte by byte, in fp64. A cache is uint8 `[pages, P, 1, bytes]`."""

import numpy as np
import torch

WIDTHS = {656: 576, 584: 512, 132: 128}
GROUPS = {656: (4, 128), 584: (7, 64), 132: (1, 128)}  # how many scales a key has, and the codes of each


def _e4m3(code):
    exponent, fraction = code >> 3 & 15, code & 7
    size = fraction * 2.0**-9 if exponent == 0 else (8 + fraction) * 2.0 ** (exponent - 10)
    return np.nan if code & 127 == 127 else -size if code & 128 else size


E4M3_VALUES = np.array([_e4m3(code) for code in range(256)])


def places(size, page_size):
    """Where in a page each token's codes, scales and bf16 columns lie, as three `[P, bytes]` arrays."""
    t = np.arange(page_size)[:, None]
    starts, counts = {
        656: ((656 * t, 656 * t + 512, 656 * t + 528), (512, 16, 128)),
        584: ((576 * t, 576 * page_size + 8 * t, 576 * t + 448), (448, 7, 128)),
        132: ((128 * t, 128 * page_size + 4 * t, t), (128, 4, 0)),
    }[size]
    return [start + np.arange(count) for start, count in zip(starts, counts, strict=True)]


def parts(cache):
    """The codes, scales and bf16 columns of every slot, as numbers."""
    pages, page_size, _, size = cache.shape
    memory = cache.cpu().numpy().reshape(pages, page_size * size)
    codes, scales, plain = (
        np.ascontiguousarray(memory[:, x]).reshape(pages * page_size, x.shape[1])
        for x in places(size, page_size)
    )
    with np.errstate(invalid="ignore"):
        scales = 2.0 ** (scales - 127.0) if size == 584 else scales.view("<f4").astype(np.float64)
        plain = plain.astype(np.uint32)
        plain = (
            np.ascontiguousarray(plain[:, 1::2] << 24 | plain[:, ::2] << 16)
            .view(np.float32)
            .astype(np.float64)
        )
    return [torch.from_numpy(x) for x in (E4M3_VALUES[codes], scales, plain)]


def keys(cache):
    """`[slots, width]`."""
    codes, scales, plain = parts(cache)
    return torch.cat([codes * scales.repeat_interleave(GROUPS[cache.shape[3]][1], 1), plain], 1)


def random_cache(size, pages, page_size, generator, gap=0):
    """Finite keys, with `gap` bytes between pages. Scales in fp32 are no powers of two."""
    shape, rng = (pages, page_size), np.random.default_rng(int(torch.randint(2**31, (), generator=generator)))
    memory = np.full((pages, page_size * size + gap), 255, np.uint8)
    codes, scales, plain = places(size, page_size)
    memory[:, codes] = rng.integers(40, 127, (*shape, codes.shape[1])) + 128 * rng.integers(
        2, size=(*shape, codes.shape[1])
    )
    if size == 584:
        memory[:, scales] = rng.integers(119, 122, (*shape, 7))
    else:
        memory[:, scales] = rng.uniform(0.004, 0.016, (*shape, GROUPS[size][0])).astype("<f4").view(np.uint8)
    halves = rng.standard_normal((*shape, plain.shape[1] // 2)).astype("<f4").view("<u2")[..., 1::2]
    memory[:, plain] = np.ascontiguousarray(halves).view(np.uint8)
    return torch.from_numpy(memory)[:, : page_size * size].view(pages, page_size, 1, size)


def put(cache, slots, part, values):
    """Write the bytes of `[T, n]` values as those slots' codes (part 0), scales (1) or bf16 columns (2)."""
    pages, page_size, _, size = cache.shape
    own, slots = torch.from_numpy(places(size, page_size)[part]).to(cache.device), slots.to(cache.device)
    data = values.contiguous().view(torch.uint8).to(cache.device)
    cache.view(pages, page_size * size)[slots[:, None] // page_size, own[slots % page_size]] = data


def spoil(cache, slots):
    """Fill those slots with bytes that read as NaN."""
    pages, page_size, _, size = cache.shape
    own = torch.from_numpy(np.concatenate(places(size, page_size), 1)).to(cache.device)
    cache.view(pages, page_size * size)[slots[:, None] // page_size, own[slots % page_size]] = 255
