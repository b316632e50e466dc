"""Softmax attention's results over masks, shapes and awkward inputs."""

import random

import pytest
import torch

import keen_attn as ka
from hstu_problems import BANDS, INTERVALS, MASKS, assert_accurate
from sites import NAN, offsets
from softmax_problems import KINDS, Packed, Padded, precisions

RAGGED = [1, 0, 63, 64, 65, 3, 127, 129, 0, 193, 7, 257, 15, 16]


@pytest.mark.parametrize("mask", MASKS)
def test_ragged_self_attention(site, mask):
    Packed(site, RAGGED, mask=mask).check()


@pytest.mark.parametrize("mask", BANDS + INTERVALS)
def test_ragged_cross_attention_with_grouped_heads(site, mask):
    Packed(site, [1, 40, 0, 129, 200, 90, 41], [300, 41, 90, 250, 9, 0, 40], mask, heads=(6, 2)).check()


@pytest.mark.parametrize("lengths", [(137, 193), (201, 70)], ids=str)
@pytest.mark.parametrize("mask", [*BANDS, *INTERVALS, "boolean", "groups"])
def test_padded_batches(site, mask, lengths):
    Padded(site, 2, *lengths, mask, heads=(4, 2)).check()


def random_options(rng):
    kv_heads = rng.randint(1, 3)
    return {
        "heads": (kv_heads * rng.randint(1, 3), kv_heads),
        "dims": (rng.randint(33, 64), rng.randint(33, 64)),
        "scale": rng.choice([None, 0.2, -0.1]),
        "index_dtype": rng.choice([torch.int32, torch.int64]),
        "seed": rng.randrange(1000),
    }


@pytest.mark.parametrize("seed", range(16))
def test_random_packed_batches(site, seed):
    rng = random.Random(seed)
    len_k = [50] + [
        rng.choice([0, rng.randint(1, 20), rng.randint(1, 300)]) for _ in range(rng.randint(1, 9))
    ]
    len_q = [50] + [rng.choice([n, rng.randint(0, 2 * n + 3)]) for n in len_k[1:]]
    mask, spare = (BANDS + INTERVALS)[seed % 8], (rng.choice([0, 9]), rng.choice([0, 200]))
    Packed(site, len_q, len_k, mask, before=rng.choice([0, 70]), spare=spare, **random_options(rng)).check()


@pytest.mark.parametrize("seed", range(32))
def test_random_boolean_masks(site, seed):
    """Every way to broadcast, with and without a band, and with whole tiles hidden and shown."""
    rng = random.Random(seed)
    lengths = rng.choice([1, rng.randint(2, 200)]), rng.randint(2, 400)
    problem = Padded(site, rng.randint(1, 3), *lengths, rng.choice(BANDS[:5]), **random_options(rng))
    full = *problem.q.shape[:3], lengths[1]
    mask = problem.coins(*(size if seed >> axis & 1 else 1 for axis, size in enumerate(full)))
    for value in (False, True):
        start = rng.randrange(lengths[1])
        mask[..., start : start + 150] = value
    while mask.ndim and len(mask) == 1 and seed >= 16:
        mask = mask[0]
    problem.options["mask"] = mask
    problem.check()


def test_a_padding_mask(site):
    lengths = torch.tensor([300, 1, 0, 128, 65], device=site.device)
    mask = torch.arange(300, device=site.device) < lengths[:, None, None, None]
    problem = Padded(site, 5, 140, 300, {"mask": mask})
    problem.check()
    for grad in problem.autograd()[2:]:
        assert not grad.masked_select(~mask.mT).any()


@pytest.mark.parametrize("mask", KINDS)
def test_rows_that_see_no_key_give_zeros(site, mask):
    problem = Padded(site, 2, 200, 60, mask)
    blind = [0, 5, *range(10, 140)]  # under the causal mask, these stand before the first key
    if mask == "intervals":
        problem.options["mask"].bounds[:, blind] = 0
    if mask == "boolean":
        problem.options["mask"][:, :, blind] = False
    for precision in precisions(site):
        out, dq, dk, dv = problem.autograd(precision=precision)
        assert not out[:, :, blind].any() and not dq[:, :, blind].any()
        problem.verify(out, dq, dk, dv)


@pytest.mark.parametrize(
    "spans", [[], [(600, 690), (0, 10), (130, 200)], [(i, i + 30) for i in range(630, 0, -70)]], ids=len
)
def test_intervals_shared_by_the_batch(site, spans):
    bounds = torch.tensor(spans, dtype=torch.int64, device=site.device).view(len(spans), 2)
    Padded(site, 3, 70, 700, {"mask": ka.Intervals(bounds.expand(1, 70, -1, 2))}).check()


@pytest.mark.parametrize("dims", [(1, 1), (20, 32), (128, 128), (72, 40), (256, 200)], ids=str)
def test_head_sizes(site, dims):
    Padded(site, 2, 150, dims=dims).check()


def test_fp16(site):
    Packed(site, [150, 3, 70], [150, 90, 60], dtype=torch.float16).check()
    Padded(site, 2, 150, dtype=torch.float16).check()


@pytest.mark.parametrize("scale", [-0.125, 0, -0.0, 1e-60, 1])
@pytest.mark.parametrize("mask", KINDS)
def test_any_sign_of_scale(site, mask, scale):
    Padded(site, 1, 100, 90, mask, scale=scale).check()


@pytest.mark.parametrize(("batch", "len_q", "len_k"), [(0, 5, 5), (2, 0, 5), (2, 5, 0), (2, 0, 0)])
@pytest.mark.parametrize("mask", KINDS)
def test_empty_padded_batches(site, mask, batch, len_q, len_k):
    problem = Padded(site, batch, len_q, len_k, mask)
    for got, like in zip(problem.autograd(), (problem.dout, problem.q, problem.k, problem.v), strict=True):
        assert torch.equal(got, torch.zeros_like(like))


@pytest.mark.parametrize("spare", [0, 5])
@pytest.mark.parametrize(("len_q", "len_k"), [([], []), ([0, 0], [0, 0]), ([0, 7], [9, 0])], ids=str)
def test_empty_packed_batches(site, len_q, len_k, spare):
    problem = Packed(site, len_q, len_k, spare=(spare, spare))
    for got, like in zip(problem.autograd(), (problem.dout, problem.q, problem.k, problem.v), strict=True):
        assert torch.equal(got, torch.zeros_like(like))


def test_keys_without_queries_get_zero_gradients(site):
    problem = Packed(site, [70, 0, 30], [70, 200, 50])
    for precision in precisions(site):
        out, dq, dk, dv = problem.autograd(precision=precision)
        assert not dk[70:270].any() and not dv[70:270].any()
        problem.verify(out, dq, dk, dv)


def test_key_offsets_default_to_the_queries(site):
    problem = Packed(site, [70, 30])
    problem.verify(ka.attention_packed(problem.q, problem.k, problem.v, problem.cu_q, **problem.keywords))


@pytest.mark.parametrize("poison", [NAN, float("inf")])
@pytest.mark.parametrize("padded", [False, True])
def test_a_nan_stays_in_its_sequence(site, padded, poison):
    problem = Padded(site, 3, 70, mask="full") if padded else Packed(site, [60, 70, 65], mask="full")
    expected = problem.expected()
    middle = slice(*problem.cu_q[1:3].tolist())
    for x in (problem.q, problem.k, problem.v, problem.dout):
        x[1 if padded else middle] = poison
    for precision in precisions(site):
        for got, want in zip(problem.autograd(precision=precision), expected, strict=True):
            got = problem.pack(got).clone()
            assert not got[middle].isfinite().any()
            got[middle] = want[middle] = 0
            assert_accurate("other sequences", got, want, problem.cu_q)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.large
def test_a_batch_of_65536(site, padded):
    """Copies of a small batch, so that the oracle runs once."""
    small = Padded(site, 8, 2, 3, heads=(1, 1), dims=(8, 8))
    copies = 65536 // 8
    large = Padded(site, 1, 1) if padded else Packed(site, [1])
    large.cu_q, large.cu_k = (offsets([n] * 65536, site.device) for n in (2, 3))
    for name in ("q", "k", "v", "dout"):
        x = getattr(small, name).repeat(copies, 1, 1, 1)
        setattr(large, name, x if padded else small.pack(x))
    expected = [x.repeat(copies, 1, 1) for x in small.expected()]
    for precision in precisions(site):
        large.compare(large.autograd(precision=precision), expected)


@pytest.mark.parametrize("options", [{"deterministic": True}, {"precision": "highest"}], ids=str)
def test_the_same_bits_each_run(site, options):
    problem = Packed(site, [400, 129], heads=(4, 1), **options)
    assert all(map(torch.equal, problem.autograd(), problem.autograd()))


@pytest.mark.parametrize("reach", [0, 20])
def test_a_row_before_the_first_key_sees_no_context(site, reach):
    problem = Padded(site, 2, 200, 70, {"mask": ka.Targets(5, 3, max_attn_len=reach)})
    problem.check()
    out = problem.forward()
    assert not out[:, :, :130].any() and out[:, :, 130:].any(3).all()
