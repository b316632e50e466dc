"""A user's `score_mod`, for softmax attention and HSTU."""

import random

import pytest
import torch

import keen_attn as ka
from hstu_problems import MASKS, Problem
from oracles import modified
from score_operations import FAMILIES
from scored_problems import (
    PEAKED_OR_REDONE,
    alibi,
    assert_near,
    by_distance,
    check,
    compare,
    everything,
    expected,
    learn,
    normal,
    packed,
    padded,
    peaked_or_redone,
    run,
)
from softmax_oracle import BF16, FP16
from softmax_problems import Packed

operators = pytest.mark.parametrize("kind", [Packed, Problem], ids=["softmax", "hstu"])


@pytest.mark.parametrize("learns", [False, True])
def test_alibi(site, learns):
    check(padded(site), score_mod=alibi, tables=[normal(site, 4, learns=learns)])


@operators
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_a_learned_table_by_distance(site, kind, dtype):
    check(packed(site, "window", kind), score_mod=by_distance, tables=[normal(site, 4, 32, dtype=dtype)])


def every_distance(score, b, h, i, j, table):
    return score + table[h, j - i + 150]


@operators
@pytest.mark.parametrize("dim", [64, 128])
def test_a_learned_table_with_every_distance(site, kind, dim):
    problem = packed(site, "full", kind, dims=(dim, dim))
    check(problem, score_mod=every_distance, tables=[normal(site, 4, 500)])


def test_a_table_with_every_distance_beside_a_bias_a_sink_and_dropout(site):
    features = {"bias": normal(site, 4, 150, 203, dtype=BF16), "sink": normal(site, 4), "dropout_p": 0.2}
    check(padded(site), score_mod=every_distance, tables=[normal(site, 4, 400)], **features)


def test_the_gradient_of_a_table_in_heads_that_are_peaked_or_redone(site):
    """The two sequences share the table. In each head, their gradients have about the same size."""
    heads, (q, k, v, dout) = peaked_or_redone(site, 150)
    table = torch.zeros(4, 300, device=site.device, requires_grad=True)
    out = ka.attention(q, k, v, score_mod=lambda *place: every_distance(*place, table), backend=site.backend)
    for h, got in enumerate(torch.autograd.grad(out, table, dout)[0].cpu()):
        want = sum(modified.oracle(*sequence[h])["dscores"] for sequence in heads)
        assert_near(
            got, torch.stack([want.diagonal(x).sum() for x in range(-150, 150)]), BF16, PEAKED_OR_REDONE[0][h]
        )


@pytest.mark.parametrize("dim", [64, 512])
def test_terms_that_follow_from_the_distance_and_others_that_look_so(site, dim):
    def score_mod(score, b, h, i, j, buckets, table):
        bucket = (j > i) * 8 + ((i - j).abs() + 1).float().log2().long()
        others = table[i + j] + table[2 * i - j + 203] + (i + i > j) + table[j] * table[i.long() - j + 203]
        return score + buckets[bucket, h] + others / 2

    problem, tables = padded(site, "full", dims=(dim, dim)), [normal(site, 16, 4), normal(site, 512)]
    check(problem, score_mod=score_mod, tables=tables)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_operation(site, family):
    """One expression sums a whole family, since each expression is a kernel to compile."""

    def score_mod(score, b, h, i, j, table):
        terms = [operation(score, table[h, j], i - 70, j + 1) for operation in FAMILIES[family].values()]
        return score + sum(term.float().clamp(-20, 20) for term in terms) / len(terms)

    table = (normal(site, 4, 203, learns=False).mul(8).round() / 8 + 1 / 16).requires_grad_()
    check(padded(site, "full", dtype=FP16), score_mod=score_mod, tables=[table])


def test_a_value_at_its_bound_keeps_its_gradient(site):
    def gradient(bound):
        table = (0 * normal(site, 4, 203, learns=False)).requires_grad_()
        q = normal(site, 1, 4, 203, 64, dtype=BF16, learns=False) / 4
        out = ka.attention(
            q, q, q, score_mod=lambda s, b, h, i, j: s + bound(table[h, j]), backend=site.backend
        )
        return torch.autograd.grad(out.float().square().sum(), table)[0]

    got, wanted = gradient(lambda x: x.clamp(min=0).clamp(max=0)), gradient(lambda x: x)
    assert (got - wanted).norm() < 1e-3 * wanted.norm()


def test_a_score_held_at_a_pole_has_no_gradient(site):
    def score_mod(score, b, h, i, j):
        return torch.where(j % 2 == 0, score.abs() + 1, 0).sqrt() + (score - 99).relu() ** 0.75

    check(padded(site, "full"), score_mod=score_mod)


@operators
def test_tables_of_every_kind(site, kind):
    """Chained indices, one of no dimensions, one read twice, and indices out of other tables."""

    def score_mod(score, b, h, i, j, cube, gain, ids, flags):
        own = cube[b][h][ids[i]] if score.ndim == 0 else cube[b, h, ids[i]]  # dense code cannot chain them
        bonus = torch.where(flags[j], own * cube[b, 0, ids[j]], 0)
        return score * (1 + gain / 8) + bonus

    ids = torch.arange(131, device=site.device) * 7 % 11
    tables = [normal(site, 5, 4, 11), normal(site), ids, ids.to(torch.int16) > 3]
    check(packed(site, "causal", kind), score_mod=score_mod, tables=tables)


def test_the_bias_of_the_hstu_paper(site):
    def score_mod(score, b, h, i, j, by_position, by_time, times):
        gap = times[b, (i + 1).clamp(max=130)] - times[b, j]
        bucket = (gap.abs().clamp(min=1).log() / 0.301).long().clamp(0, 128)
        return score + by_position[j - i + 131 - 1] + by_time[bucket]

    steps = torch.randint(10**5, (5, 131), generator=torch.Generator().manual_seed(0))
    tables = [normal(site, 261), normal(site, 129), (1_700_000_000 + steps.cumsum(1)).to(site.device)]
    check(packed(site, "causal", Problem), score_mod=score_mod, tables=tables)


@pytest.mark.parametrize("stride", [1, 2**33], ids=["int32", "int64"])
def test_an_index_outside_a_table_reads_its_last_element(site, stride):
    def outside(score, b, h, i, j, table):
        return score + table[(j - i if stride == 1 else (j - i).long()) * stride]

    def inside(score, b, h, i, j, table):
        index = (j - i).long() * stride
        return score + table[torch.where((index < -9) | (index >= 9), 8, index)]

    around = torch.full((27,), torch.nan, device=site.device)
    around[9:18] = normal(site, 9, learns=False)
    problem, tables = learn(padded(site, "full")), [around[9:18].requires_grad_()]
    compare(run(problem, score_mod=outside, tables=tables), expected(problem, tables, score_mod=inside), BF16)


@operators
def test_nothing_leaks_from_hidden_or_padding_positions(site, kind):
    """There the values and the slopes are NaN or infinite, and an integer is divided by zero."""

    def wild(score, b, h, i, j, gain, lengths):
        return tame(score, h, i - j + 1, lengths[b] - i, gain)

    def guarded(score, b, h, i, j, gain, lengths):
        return tame(score, h, (i - j + 1).clamp(min=1), lengths[b] - i, gain)

    def tame(score, h, distance, left, gain):
        return score * gain[h] * torch.log(distance) / 4 + score * left.rsqrt() + 3 // distance

    problem = learn(kind(site, [70, 131, 61], mask="causal", heads=(4, 2)))
    tables = [normal(site, 4), problem.cu_q.diff()]
    compare(run(problem, score_mod=wild, tables=tables), expected(problem, tables, score_mod=guarded), BF16)


@operators
def test_a_score_of_minus_infinity_hides_its_key(site, kind):
    def score_mod(score, b, h, i, j):
        return torch.where(((i + j) % 3 == 0) | (i == 4) | (j < 64 * (h % 2)), -torch.inf, score)

    check(packed(site, "full", kind), score_mod=score_mod)


@operators
@pytest.mark.parametrize("least", [-torch.inf, torch.finfo(BF16).min])
def test_no_score_mod_brings_back_a_key_that_a_bias_hides(site, kind, least):
    def bounded(score, b, h, i, j):
        return 2 * torch.tanh(score / 2)

    def masked(score, b, h, i, j):
        return torch.where(j % 3 == 1, -torch.inf, bounded(score, b, h, i, j))

    problem, bias = learn(packed(site, "full", kind)), torch.zeros(131, dtype=BF16, device=site.device)
    bias[1::3] = least
    compare(run(problem, bias=bias, score_mod=bounded), expected(problem, [], score_mod=masked), BF16)


def test_a_dense_table_whose_index_follows_from_the_score(site):
    table = normal(site, 150, 203, learns=False).expand(2, -1, -1)  # so the side of a tie does not matter
    check(padded(site), score_mod=lambda s, b, h, i, j, t: s + t[(s > 0).long(), i, j], tables=[table])


def test_a_score_mod_that_ignores_the_score(site):
    got = check(padded(site), score_mod=lambda score, b, h, i, j, t: t[j], tables=[normal(site, 203)])
    assert not got["dq"].any() and not got["dk"].any()


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_everything_at_once(site, dim):
    problem = padded(site, dims=(dim, dim))
    check(problem, **everything(site, problem))


def test_everything_at_once_with_an_lse_on_packed_sequences(site):
    problem = packed(site, "intervals")
    check(problem, **everything(site, problem), return_lse=True)


@pytest.mark.parametrize("dim", [128, 256])
def test_a_bias_and_a_score_mod_in_wider_hstu_heads(site, dim):
    features = {
        "bias": normal(site, 1, 1, 131, 131),
        "score_mod": by_distance,
        "tables": [normal(site, 4, 32)],
    }
    check(packed(site, "groups", Problem, dims=(dim, dim)), **features)


@pytest.mark.filterwarnings("ignore::keen_attn.FallbackWarning")
def test_an_operation_that_the_kernels_lack(site):
    def score_mod(score, b, h, i, j):
        return torch.erf(score) + torch.sin(j)

    problem = padded(site)
    check(problem, score_mod=score_mod, backend="auto")
    with pytest.raises(ka.UnsupportedError, match="lack erf.*lack sin"):
        run(problem, score_mod=score_mod, backend="cute")


@pytest.mark.parametrize("seed", range(8))
def test_random_problems(site, seed):
    """They share one expression, and so need only a kernel for each kind of mask."""
    rng = random.Random(seed)
    len_q, len_k = ([rng.choice([0, 1, 17, 64, 129, 150]) for _ in range(3)] + [70] for _ in range(2))
    heads = rng.choice([(2, 1), (3, 3), (6, 2)])
    problem = Packed(site, len_q, len_k, rng.choice(MASKS), heads=heads, spare=(3, 1), seed=seed)
    changes = {"softcap": rng.uniform(1, 30), "dropout_p": rng.uniform(0.05, 0.6)}
    check(problem, **everything(site, problem) | changes)
