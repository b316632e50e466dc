"""`ka.dsa_topk_paged` and `ka.sparse_mla_paged`."""

import random

import pytest
import torch

import keen_attn as ka
from behaviour.tensor_kinds import assert_equal, variants, wrapped
from dsa_paged_problems import Sparse, Topk
from oracles import fp8_cache
from oracles.sparse import CASES, SCALE
from paged_problems import E4M3

each_mla_format = pytest.mark.parametrize("size", [656, 584])
few_and_many_heads = pytest.mark.parametrize("heads", [8, 24])


@pytest.mark.parametrize("page_size", [1, 16, 64])
def test_contexts_of_about_topk_keys_in_shuffled_pages(site, page_size):
    Topk(site, [[63, 64], [65, 67], [0, 0], [1, 0], [300, 299]], 64, page_size=page_size).check()


def test_the_keys_are_those_that_dsa_topk_chooses(site):
    """With one head, half of the scores tie at zero."""
    problem = Topk(site, [[1200, 700, 1201]], 500, heads=1)
    q, cache, weights, lengths = (problem.arguments[x] for x in ("q", "k_cache", "weights", "seqlens_k"))
    k, scales, _ = (x[problem.slots[0]].float().to(site.device) for x in fp8_cache.parts(cache))
    ranges = 0 * lengths[0], lengths[0]
    ids = ka.dsa_topk(q[0], k.to(E4M3), weights[0], *ranges, 500, k_scale=scales[:, 0], backend=site.backend)
    assert torch.equal(problem.positions(problem.call())[0], ids.cpu().long())


def test_requests_that_share_pages_choose_the_same_slots(site):
    problem = Topk(site, [[100], [100]], 20)
    for name in ("q", "weights", "block_table"):
        problem.arguments[name][1] = problem.arguments[name][0]
    out = torch.zeros(2, 1, 40, dtype=torch.int32, device=site.device)
    first, second = problem.call(out=out[..., ::2])
    assert torch.equal(first, second) and torch.equal(out[0, :, ::2], first) and not out[..., 1::2].any()


@pytest.mark.parametrize("seed", range(4))
def test_random_selections(site, seed):
    draw = random.Random(seed)
    rows, topk = draw.randint(1, 3), draw.choice([1, 7, 50])
    lengths = [[draw.randint(0, 150) for _ in range(rows)] for _ in range(draw.randint(1, 4))]
    Topk(site, lengths, topk, heads=draw.choice([3, 8]), page_size=2 ** draw.randint(0, 6), seed=seed).check()


@pytest.mark.parametrize(("heads", "rows"), [(64, 1), (32, 2), (47, 3), (13, 4)])
def test_a_long_request_among_short_ones(site, heads, rows):
    lengths = [[n + 3 * i for i in range(rows)] for n in (40, 9000, 1300)]
    Topk(site, lengths, 300, heads=heads).check()


@pytest.mark.parametrize("pattern", ["rising", "falling", "tied"])
def test_more_good_keys_than_a_list_holds(site, pattern):
    positions = torch.arange(40000)
    scales = {"rising": 1 + positions, "falling": 40000 - positions, "tied": 1 + 0 * positions}[pattern]
    problem = Topk(site, [[40000, 39001]] + [[0, 0]] * 300, 2048).follow(scales)
    firsts = torch.tensor([[40000], [39001]]) - 2048 if pattern == "rising" else torch.zeros(2, 1).long()
    assert torch.equal(problem.call()[0].cpu().long(), problem.slots[0][firsts + torch.arange(2048)])


def test_a_page_of_the_indexer_more_than_two_gigabytes_into_the_cache(site):
    problem = Topk(site, [[100, 101]], 20)
    near, table = problem.arguments["k_cache"], problem.arguments["block_table"]
    skipped = 2**31 // near[0].numel() + 1
    far = near.new_empty(skipped + len(near), *near.shape[1:])
    far[skipped:] = near
    problem.verify(problem.call(k_cache=far, block_table=table + skipped) - 64 * skipped)


def test_selecting_for_no_queries(site):
    assert Topk(site, [[], []], 5).call().shape == (2, 0, 5)
    problem = Topk(site, [[9]], 5)
    empty = {name: problem.arguments[name][:0] for name in ("q", "weights", "seqlens_k", "block_table")}
    assert problem.call(**empty).shape == (0, 1, 5)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("seqlens_k", -1, "seqlens_k must not be negative, got -1 for sequence 1"),
        ("seqlens_k", 193, "seqlens_k must not exceed the 192 keys"),
        ("block_table", 5, r"block_table must name pages of the cache, in \[0, 5\), got 5 at \[1, 1\]"),
    ],
)
def test_the_indexer_refuses_wrong_metadata(site, monkeypatch, name, value, message):
    monkeypatch.setenv("KEEN_ATTN_CHECK", "1")
    problem = Topk(site, [[5, 6], [70, 71]], 8)
    problem.arguments[name][1, 1] = value
    with pytest.raises(ValueError, match=message):
        problem.call()


@each_mla_format
@pytest.mark.parametrize("extra", [0, 11])
@pytest.mark.parametrize(("heads", "dtype"), [(8, torch.bfloat16), (16, torch.float16)], ids=str)
def test_sparse_attention_over_the_dequantised_keys(site, size, extra, heads, dtype):
    Sparse(site, size, heads=heads, extra=extra, dtype=dtype).check()


@each_mla_format
def test_one_sink_beside_both_caches(site, size):
    sink = torch.tensor([5, 0, -torch.inf, torch.inf, 9, 2, 3, -4])
    Sparse(site, size, extra=11, page_size=2, sink=sink, scale=-0.05).check()


@each_mla_format
@pytest.mark.parametrize(("heads", "dtype"), [(20, torch.bfloat16), (70, torch.float16)], ids=str)
def test_many_heads_over_many_slots(site, size, heads, dtype):
    """A lone query splits its slots, and one split has some of each cache."""
    for rows in (1, 5):
        options = {"page_size": 3, "extra": 37, "dtype": dtype, "sink": torch.arange(heads) / 8}
        Sparse(site, size, rows, 230, heads=heads, **options).check()


@few_and_many_heads
@pytest.mark.parametrize("case", CASES)
def test_hard_inputs_written_to_a_cache(site, case, heads):
    """They include offsets in the keys, peaked rows and huge logits."""
    q, kv, _ = (x.to(site.device) for x in CASES[case](heads, 128, torch.bfloat16))
    slots = torch.randperm(128, generator=torch.Generator().manual_seed(0))[None]
    problem = Sparse(site, 656, 1, q=q[None], slots=slots, scale=SCALE)
    cache = problem.arguments["kv_cache"]
    ka.write_cache(cache, problem.arguments["slots"][0], kv)
    problem.check()
    if case != "exact_logits":  # which fp32 holds only while the keys are whole numbers
        groups = kv[:, :512].float().unflatten(1, (4, 128))
        scales = groups.abs().amax(2) / 448  # as vLLM chooses them
        fp8_cache.put(cache, slots[0], 0, (groups / scales[..., None]).flatten(1).to(E4M3))
        fp8_cache.put(cache, slots[0], 1, scales)
        problem.check()


@few_and_many_heads
def test_the_heaviest_weight_with_the_largest_mantissa_in_fp16(site, heads):
    """The last key has almost eight times the weight of the others, which leaves the row maximum as it is."""
    problem = Sparse(site, 656, 1, heads=heads, dtype=torch.float16, slots=torch.arange(96)[None], scale=1.0)
    cache, q, keys = problem.arguments["kv_cache"], problem.arguments["q"], torch.ones(96, 576)
    keys[:, -1], q[:] = 0, 0
    keys[-1, -1], q[..., -1] = 1, 2.0781
    ka.write_cache(cache, problem.arguments["slots"][0], keys.to(site.device))
    fp8_cache.put(cache, torch.arange(96), 1, torch.full((96, 4), 1.9999 / 256))
    problem.check()


@each_mla_format
@few_and_many_heads
def test_every_code_is_read_exactly_and_nan_keeps_to_its_rows(site, size, heads):
    """Each query has one key, so its output is that key."""
    problem = Sparse(site, size, 3, heads=heads, slots=torch.tensor([[5], [6], [7]]))
    cache, (groups, width) = problem.arguments["kv_cache"], fp8_cache.GROUPS[size]
    values = torch.arange(256, dtype=torch.uint8).view(E4M3).float().nan_to_num().repeat(3, 3)
    values = values[:, : fp8_cache.WIDTHS[size]].clone()
    values[:, : groups * width : width] = 448
    values[1] *= 2.0**-40
    values[2, 130] = torch.nan
    ka.write_cache(cache, problem.arguments["slots"][:, 0], values.to(site.device))
    out, lse = problem.call()
    assert torch.equal(out[:2].float().cpu(), values[:2, None, :512].expand(-1, heads, -1))
    assert lse[:2].isfinite().all() and lse[2].isnan().all() and out[2].isnan().all()


@pytest.mark.parametrize(
    "make", [lambda site: Topk(site, [[130, 131], [9, 70]], 8), lambda site: Sparse(site, 656, extra=3)]
)
def test_dsa_with_any_strides_and_wide_integers(site, make):
    """The pages are then not aligned, and the requests' queries are no rows of one matrix."""
    problem, odd = make(site), {}
    for name, x in problem.arguments.items():
        if torch.is_tensor(x):
            x = x.long() if x.dtype == torch.int32 else x
            strides = (x.stride(0) + 13, *x.stride()[1:]) if "cache" in name else _reversed_strides(x)
            odd[name] = x.new_empty_strided(x.shape, strides).copy_(x)
    if isinstance(problem, Topk):
        odd["out"] = torch.zeros(8, 2, 2, dtype=torch.int32, device=site.device).permute(2, 1, 0)
    assert_equal(problem.call(**odd), problem.call(), "strides")


def _reversed_strides(x):
    return torch.empty(x.shape[::-1]).stride()[::-1]


def test_empty_caches_and_slots(site):
    problem = Sparse(site, 584, extra=5)
    cache, slots = problem.arguments["kv_cache"], problem.arguments["slots"]
    for emptied in ({"kv_cache": cache[:0]}, {"kv_cache": cache, "slots": slots[:, :0]}):
        problem.arguments |= emptied
        problem.check()
    out, lse = problem.call(extra_cache=None, extra_slots=None)
    assert not out.any() and (lse == -torch.inf).all()
    assert Sparse(site, 656, 0).call()[0].shape == (0, 8, 512)


@each_mla_format
def test_a_slot_more_than_two_gigabytes_into_the_cache(site, size):
    """Memory that is never touched costs a CPU nothing."""
    far = torch.empty(2**31 // (64 * size) + 2, 64, 1, size, dtype=torch.uint8, device=site.device)
    problem = Sparse(site, size, slots=torch.arange(48, dtype=torch.int32).view(3, 16))
    near, slots = problem.arguments["kv_cache"], problem.arguments["slots"]
    values, moved = problem.arguments["q"].flatten(0, 1).repeat(2, 1), slots + 64 * (len(far) - 1)
    ka.write_cache(near, slots.flatten(), values)
    ka.write_cache(far, moved.flatten(), values)
    problem.verify(problem.call(kv_cache=far, slots=moved))


@pytest.mark.parametrize(
    "make", [lambda site: Topk(site, [[30, 31]], 8), lambda site: Sparse(site, 584, extra=3)]
)
def test_dsa_with_tensor_subclasses(site, make):
    problem = make(site)
    for name, (odd, plain) in variants(problem.arguments, wrapped):
        assert_equal(problem.call(**odd), problem.call(**plain), name)


def test_sparse_attention_has_autocast_and_no_autograd(site):
    problem = Sparse(site, 656)
    with torch.autocast(site.device, torch.bfloat16):
        results = problem.call(q=problem.arguments["q"].float().requires_grad_())
    problem.verify(results)
    assert not any(x.requires_grad for x in results)


def test_one_compiled_decoding_step_serves_every_batch(site, fresh_compiler):
    def step(selection, attention):
        return ka.dsa_topk_paged(**selection, backend=site.backend), ka.sparse_mla_paged(
            **attention, backend=site.backend
        )

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn, (lengths, rows) in enumerate([([[300, 9, 20]] * 5, 11), ([[70, 3]] * 2, 7)]):
        selection, attention = Topk(site, lengths, 10), Sparse(site, 584, rows, 30 + rows, extra=13)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            slots, results = compiled(selection.arguments, attention.arguments)
        selection.verify(slots)
        attention.verify(results)
