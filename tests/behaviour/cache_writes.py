"""`ka.write_cache`."""

import pytest
import torch

import keen_attn as ka
from behaviour.tensor_kinds import negated, variants, wrapped
from dsa_paged_problems import cache_with
from oracles import fp8_cache

each_format = pytest.mark.parametrize("size", [656, 584, 132])


def _cache(site, size, page_size=4):
    return cache_with(site, size, 5, page_size, torch.arange(5 * page_size), torch.Generator().manual_seed(0))


def _values(site, size, count, dtype=torch.bfloat16):
    """Each 64 columns have a size of their own."""
    generator, groups = torch.Generator().manual_seed(1), fp8_cache.WIDTHS[size] // 64
    sizes = 2 ** (20 * torch.rand(count, groups, 1, generator=generator) - 12)
    return (torch.randn(count, groups, 64, generator=generator) * sizes).flatten(1).to(site.device, dtype)


def _memory(cache):
    """With the gaps between its pages."""
    return cache.new_empty(0).set_(cache.untyped_storage()).clone()


def _assert_holds(cache, slots, values):
    """Each scale is the least power of two that fits, and each code the nearest."""
    (codes, scales, plain), values = (x[slots] for x in fp8_cache.parts(cache)), values.cpu().float().double()
    groups = values[:, : codes.shape[1]].unflatten(1, fp8_cache.GROUPS[cache.shape[3]])
    assert torch.equal(scales, 2 ** (groups.abs().amax(2) / 448).log2().ceil().clamp(min=-126))
    exact = (groups / scales[..., None]).flatten(1)
    nearest = (exact[..., None] - torch.from_numpy(fp8_cache.E4M3_VALUES).nan_to_num()).abs().amin(2)
    assert torch.equal((codes - exact).abs(), nearest)
    assert torch.equal(plain, values[:, codes.shape[1] :].bfloat16().double())


@each_format
@pytest.mark.parametrize(
    ("page_size", "dtype"), [(64, torch.bfloat16), (2, torch.float16), (4, torch.float32)], ids=str
)
def test_keys_are_quantised_into_their_slots_alone(site, size, page_size, dtype):
    cache, values = _cache(site, size, page_size), _values(site, size, 7, dtype)
    slots = torch.tensor([-1, 5 * page_size - 1, 3, -1, 4, 1, -1])
    kept, want = slots >= 0, _cache(site, size, page_size)
    ka.write_cache(cache, slots.to(site.device), values.T.contiguous().T)
    _assert_holds(cache, slots[kept], values[kept])
    for x in (cache, want):
        fp8_cache.spoil(x, slots[kept].to(site.device))
    assert torch.equal(fp8_cache.keys(cache).nan_to_num(), fp8_cache.keys(want).nan_to_num())


@each_format
def test_a_write_leaves_the_gaps_between_pages(site, size):
    buffer = torch.full((3, 2 * size + 5), 77, dtype=torch.uint8, device=site.device)
    cache, values = buffer[:, 3:-2].view(3, 2, 1, size), _values(site, size, 6)
    ka.write_cache(cache, torch.arange(6, device=site.device), values)
    _assert_holds(cache, slice(None), values)
    assert (buffer[:, :3] == 77).all() and (buffer[:, -2:] == 77).all()


@each_format
def test_scales_at_the_edges_of_their_range(site, size):
    tops = torch.tensor([0, 1e-40, 1e-30, 448, 448.0001, 447.9999, 224, -3.5, 1, 1e38], device=site.device)
    cache, values = _cache(site, size), tops[:, None] * torch.linspace(1, -1, 64, device=site.device)
    values = values.repeat(1, fp8_cache.WIDTHS[size] // 64)
    ka.write_cache(cache, torch.arange(10, dtype=torch.int32, device=site.device), values)
    _assert_holds(cache, slice(10), values)


@each_format
def test_what_is_not_finite_reads_as_nan(site, size):
    cache, values = _cache(site, size), _values(site, size, 4)
    values[:3, 5] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    ka.write_cache(cache, torch.arange(4, device=site.device), values)
    assert fp8_cache.keys(cache)[:3, 5].isnan().all()
    _assert_holds(cache, slice(3, 4), values[3:])


@each_format
@pytest.mark.parametrize("count", [0, 1, 3])
def test_skipping_every_key_changes_nothing(site, size, count):
    cache, slots = _cache(site, size), torch.full((count,), -1, device=site.device)
    before = _memory(cache)
    for each in (cache, cache[:0]):
        ka.write_cache(each, slots, _values(site, size, count))
    assert torch.equal(_memory(cache), before)


@pytest.mark.parametrize("slot", [-2, 20, 2**40])
def test_a_slot_outside_the_cache_is_refused(site, monkeypatch, slot):
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    with pytest.raises(
        ValueError, match=rf"slots must be -1 or in the cache, in \[0, 20\), got {slot} at index 1"
    ):
        ka.write_cache(_cache(site, 132), torch.tensor([0, slot], device=site.device), _values(site, 132, 2))


@pytest.mark.parametrize("kind", [wrapped, negated])
def test_writing_with_any_kind_of_tensor(site, kind):
    values = _values(site, 584, 2).requires_grad_()
    arguments = {"slots": torch.tensor([7, 2], device=site.device), "values": values}
    for _, (odd, _) in variants(arguments, kind):
        ka.write_cache(cache := _cache(site, 584), **odd)
        _assert_holds(cache, [7, 2], values.detach())


def test_one_compiled_write_serves_any_number_of_keys(site, fresh_compiler):
    compiled = torch.compile(ka.write_cache, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, count in enumerate((3, 9)):
        cache, values = _cache(site, 584), _values(site, 584, count)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            compiled(cache, torch.arange(count, device=site.device), values)
        _assert_holds(cache, slice(count), values)
