"""The text that a `score_mod` becomes, and that text's values and slopes beside plain PyTorch's."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import keen_attn as ka
from keen_attn.eager.expression import Evaluation
from keen_attn.expressions import parse
from keen_attn.kernels.specs.scoring import lacking
from keen_attn.ops.scoring import compose
from score_operations import FAMILIES

Q = torch.zeros(2, 4, 5, 8)


def traced(score_mod=None, softcap=None, bias=None, q=Q):
    tables, scoring = compose(q, q, 2, softcap, bias, score_mod)
    return [x for x in tables if x is not None], scoring


def in_place(s, t, i, j):
    x = s.clone()
    alias = x
    x += t
    x.mul_(2).clamp_(min=-1)
    total = torch.zeros_like(i * j)
    total -= i
    total //= 3
    return alias + total


def partly_without_gradients(s, t, i, j):
    with torch.no_grad():
        gate = (s + t).sigmoid()
    return s * t * gate


CANONICAL = {f"{family} {name}": x for family in FAMILIES for name, x in FAMILIES[family].items()}
SPELLINGS = {
    "reflected": lambda s, t, i, j: (
        (2 - s) + 3 / j + 100 // j + 7 % j + 2**t + (1 << j % 4) + (5 & i) + (1 < j)
    ),
    "in place": in_place,
    "alpha": lambda s, t, i, j: torch.add(s, t, alpha=2) + s.sub(i, alpha=0.5) + torch.rsub(s, t, alpha=3),
    "keywords": lambda s, t, i, j: torch.mul(input=s, other=t) + torch.pow(j, exponent=0.5),
    "true division": lambda s, t, i, j: i / j + torch.true_divide(i, 3) + j.reciprocal(),
    "powers": lambda s, t, i, j: s.square() + t**3 + t**-2 + t**0 + t**7 + i**2 + t.abs() ** 0.5,
    "clamp": lambda s, t, i, j: s.clip(-1, 1) + torch.clamp(i, max=2.5) + s.clamp(t, t + 1) + i.clamp_min(0),
    "min and max": lambda s, t, i, j: torch.min(s, t) + s.max(t) + torch.maximum(i > 0, j > 9),
    "logical": lambda s, t, i, j: torch.logical_and(i, t > 0).logical_xor(j.logical_not()) | i.logical_or(i),
    "bools": lambda s, t, i, j: ((i > 0) + (t > 0)) * (j > 5) * 2 + ((i > 0) == (j > 5)),
    "where": lambda s, t, i, j: (
        s.where(i > 0, t) + torch.where(t > 0, 1, 0) + s.where(condition=i < 0, other=2)
    ),
    "masked_fill": lambda s, t, i, j: s.masked_fill(i > 0, -3) + i.masked_fill(t > 0, 2),
    "casts": lambda s, t, i, j: t.int() + i.bool() + i.to(s) + j.type_as(t) + i.to(dtype=torch.float64),
    "narrow casts": lambda s, t, i, j: (i * j).to(torch.int8).long() + (j / 7).half().float(),
    "constants": lambda s, t, i, j: (
        s * torch.tensor(2.0) + torch.ones_like(i) + s.new_full((), 3) + i.new_ones(())
    ),
    "numpy's numbers": lambda s, t, i, j: s * np.float32(0.5) + i * np.int64(3),
    "large integers": lambda s, t, i, j: (i.long() * 2**40 + j) % 1001,
    "functions": lambda s, t, i, j: (
        F.relu(s) + torch.special.expit(s) + torch.exp2(-j) + F.tanh(t) + i.floor()
    ),
    "builtins": lambda s, t, i, j: abs(i) + pow(t, 2) + (+s) + t.round(decimals=1),
    "no_grad": partly_without_gradients,
    "a copy of the value": lambda s, t, i, j: s * s.detach().clone() + torch.as_tensor(t),
    "a cast that is changed in place": lambda s, t, i, j: (s * t).float().add_(j),
    "scaled sums": lambda s, t, i, j: torch.addcmul(s, s, t, value=0.5) + s.addcdiv(t, j / 2),
    "activations": lambda s, t, i, j: F.gelu(s + t, approximate="tanh") + F.softsign(s * t),
    "nan_to_num": lambda s, t, i, j: s * torch.nan_to_num(i / (j % 3), neginf=-3.0).clamp(max=99),
}
OTHERS = {
    "erf": lambda s, t, i, j: torch.erf(s * t) + torch.special.erf(i),
    "sin": lambda s, t, i, j: (s + j).sin(),
    "silu": lambda s, t, i, j: F.silu(s + t),
    "gelu": lambda s, t, i, j: F.gelu(s + t),
    "softplus": lambda s, t, i, j: F.softplus(s, beta=2) + F.softplus(t),
    "leaky_relu": lambda s, t, i, j: F.leaky_relu(s + t, 0.3),
    "log_sigmoid": lambda s, t, i, j: F.logsigmoid(s + t),
    "atan2": lambda s, t, i, j: torch.atan2(s, t + j),
    "lerp": lambda s, t, i, j: torch.lerp(s, t, 0.25),
    "isnan": lambda s, t, i, j: t.log().isnan() * s,
    "pow of integers": lambda s, t, i, j: (i % 5 - 2) ** (j % 4),
}


@pytest.mark.parametrize("name", CANONICAL | SPELLINGS | OTHERS)
def test_values_and_slopes_are_pytorchs(name):
    function, generator = (CANONICAL | SPELLINGS | OTHERS)[name], torch.Generator().manual_seed(0)
    score, dscore = torch.randn(2, 30, 40, generator=generator)
    table = torch.randint(-20, 20, (30, 40), generator=generator) / 8 + 1 / 16
    query, key = torch.arange(30, dtype=torch.int32)[:, None], torch.arange(40, dtype=torch.int32)
    tables, scoring = traced(lambda s, b, h, i, j: s + function(s, table[i, j], i - 15, j + 1))
    assert lacking(scoring.expression) == ((name,) if name in OTHERS else ())

    expression, numbers = parse(scoring.expression), {"integer": scoring.integers, "real": scoring.reals}
    evaluation = Evaluation(expression, {"score": score, "query": query, "key": key}, numbers, tables)
    assert [str(x.dtype) for x in evaluation.values] == [f"torch.{x.dtype}" for x in expression.nodes]
    sums = {0: torch.zeros(30 * 40)}
    got = evaluation.result("modified"), evaluation.differentiate(dscore, sums), sums[0].view(30, 40)
    leaves = score.requires_grad_(), table.requires_grad_()
    want = (score + function(*leaves, query - 15, key + 1)).float()
    grads = torch.autograd.grad(want, leaves, dscore, materialize_grads=True)
    torch.testing.assert_close(got, (want, *grads), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CANONICAL | SPELLINGS | OTHERS)
def test_the_text_is_in_its_normal_form(name):
    table = torch.zeros(5, 5, dtype=torch.bfloat16)
    function = (CANONICAL | SPELLINGS | OTHERS)[name]
    tables, scoring = traced(lambda s, b, h, i, j: function(s, table[i, j], i, j))
    expression = parse(scoring.expression)
    assert expression.sources(expression.find("modified")) == set(range(len(expression.nodes)))
    for operation, values in (("table", tables), ("integer", scoring.integers), ("real", scoring.reals)):
        assert {expression.nodes[x].slot for x in expression.find(operation)} == set(range(len(values)))
    for node in expression.nodes:
        if node.operation not in ("table", "cast"):
            kinds = {expression.nodes[x].dtype for x in node.arguments[node.operation == "where" :]}
            assert len(kinds) <= 1 and kinds <= {"bool", "int32", "int64", "float32", "float64"}


def test_the_text_of_a_soft_cap_and_a_bias():
    bias = torch.zeros(1, 4, 1, 5, dtype=torch.float64)
    (table,), scoring = traced(softcap=30, bias=bias)
    assert table is bias and scoring.reals == [30] and scoring.integers == [0, 0]
    assert scoring.expression == (
        "score float32; head int32; key int32; real0 float32; soft_cap float32 0 3; integer0 int32; "
        "integer1 int32; table0 float64 5 1 6 2; cast float32 7; add float32 4 8; modified float32 9"
    )


def test_new_numbers_and_sizes_give_the_same_text():
    def text(size, shift, gain):
        table = torch.zeros(size)
        return traced(lambda s, b, h, i, j: s * gain + table[i - j + shift] * (j < 1) + 1.0)[1].expression

    assert text(9, 1, 1.0) == text(300, 0, -math.inf) == text(1, -7, 0.0)


def test_a_tensor_is_one_table_and_an_unused_one_is_none():
    table, unused = torch.zeros(2, 5, 5)

    def score_mod(s, b, h, i, j):
        assert (unused[i, j] * b).dtype == torch.float32
        return s + table[j, i] * table[i][j]

    (found,), scoring = traced(score_mod, bias=table)
    assert found is table and not parse(scoring.expression).find("batch")
    assert traced(lambda s, b, h, i, j: s)[1].expression == ""


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint8, torch.int16, torch.bool], ids=str)
def test_a_narrow_table_is_widened(dtype):
    q, table = torch.randn(1, 2, 5, 8), torch.tensor([3, 0, 200, 1, 7]).to(dtype)
    got = ka.attention(q, q, q, score_mod=lambda s, b, h, i, j: s + table[j] * 2 / 100)
    torch.testing.assert_close(got, ka.attention(q, q, q, bias=table.float() / 50))


@pytest.mark.parametrize("compiles", [False, True])
def test_whole_tensors_made_inside_the_function(fresh_compiler, compiles):
    def score_mod(s, b, h, i, j):
        slopes = torch.exp(-torch.tensor(2.0).log() * torch.arange(4, device=s.device))
        return s + slopes.to(s)[h] * cube[:, h][1][..., j] + cube[0, h, -1] * abs(i - j) * one

    def attend(q):
        return ka.attention(q, q, q, score_mod=score_mod)

    q, cube, one, index = (
        torch.randn(2, 4, 5, 8),
        torch.randn(3, 4, 5),
        torch.full((1,), 0.5),
        torch.arange(5),
    )
    bias = (0.5 ** index[:4, None] * cube[1])[:, None] + cube[0, :, -1:, None] * (
        index[:, None] - index
    ).abs() / 2
    got = (torch.compile(attend, fullgraph=True, backend="eager") if compiles else attend)(q)
    torch.testing.assert_close(got, ka.attention(q, q, q, bias=bias))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def maybe_compiled(function, compiles):
    return torch.compile(function, fullgraph=True, backend="aot_eager") if compiles else function


def plain_attention(q, modify):
    return modify(q @ q.mT / 8**0.5).softmax(-1) @ q


def assert_same_with_gradients(got, want, leaves):
    got, want = ([x, *torch.autograd.grad(x.square().sum(), leaves)] for x in (got, want))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("function", [Rounded, Reversed])
def test_a_backward_of_the_users_own_is_never_dropped(fresh_compiler, function, compiles):
    def attend(q):
        return ka.attention(q, q, q, score_mod=lambda s, b, h, i, j: function.apply(s))

    with pytest.raises(Exception, match="cannot apply a torch.autograd.Function"):
        maybe_compiled(attend, compiles)(Q.clone().requires_grad_())


@pytest.mark.parametrize("compiles", [False, True])
def test_a_function_of_a_whole_tensor_keeps_its_backward(fresh_compiler, compiles):
    def attend(q):
        return ka.attention(q, q, q, score_mod=lambda s, b, h, i, j: s + Rounded.apply(table)[j])

    q, table = torch.randn(1, 2, 5, 8, requires_grad=True), torch.randn(5, requires_grad=True)
    want = plain_attention(q, lambda s: s + Rounded.apply(table))
    assert_same_with_gradients(maybe_compiled(attend, compiles)(q), want, [q, table])


@pytest.mark.parametrize("compiles", [False, True])
def test_no_grad_and_an_embedding(fresh_compiler, compiles):
    def score_mod(s, b, h, i, j):
        with torch.no_grad():
            held = embedding(i)[h]
        return partly_without_gradients(s, embedding(j)[h], i, j) * held

    q, embedding = torch.randn(1, 2, 5, 8, requires_grad=True), torch.nn.Embedding(5, 2)
    got = maybe_compiled(lambda q: ka.attention(q, q, q, score_mod=score_mod), compiles)(q)
    table = embedding.weight.T[:, None]
    want = plain_attention(q, lambda s: partly_without_gradients(s, table, 0, 0) * table.mT.detach())
    assert_same_with_gradients(got, want, [q, embedding.weight])


TABLE = torch.zeros(4, 5)
MANY = [torch.zeros(5) for _ in range(9)]


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (3, TypeError, "score_mod must be a function, got int"),
        (lambda s, b, h, i, j: None, TypeError, "score_mod must return one number, got None"),
        (lambda s, b, h, i, j: s if i > j else -s, TypeError, "Python control flow"),
        (lambda s, b, h, i, j: s + max(i, j), TypeError, "Python control flow"),
        (lambda s, b, h, i, j: math.tanh(s), TypeError, "Python number .* got __float__"),
        (lambda s, b, h, i, j: s * [1, 2][h], TypeError, "Python number .* got __index__"),
        (lambda s, b, h, i, j: s.item(), TypeError, "Python number .* got item"),
        (lambda s, b, h, i, j: s.softmax(0), TypeError, "pointwise operations, got softmax"),
        (lambda s, b, h, i, j: s - s.max(), TypeError, "got max along a dimension"),
        (lambda s, b, h, i, j: s + torch.rand_like(s), TypeError, "got rand_like"),
        (lambda s, b, h, i, j: torch.stack([s, s]), TypeError, "got stack"),
        (lambda s, b, h, i, j: s.data, TypeError, "got data"),
        (lambda s, b, h, i, j: s[None], TypeError, "got indexing of a score"),
        (lambda s, b, h, i, j: F.gelu(s, approximate="fast"), ValueError, "approximate must be"),
        (lambda s, b, h, i, j: F.embedding(h, TABLE, padding_idx=0)[j], TypeError, "padding_idx"),
        (lambda s, b, h, i, j: s.float().add_(1) + s, ValueError, "another name for it"),
        (lambda s, b, h, i, j: torch.no_grad()(torch.Tensor.add_)(s, 1), ValueError, "under no_grad"),
        (lambda s, b, h, i, j: s + TABLE, ValueError, r"too few indices for shape \[4, 5\]"),
        (lambda s, b, h, i, j: s + TABLE[h], ValueError, r"too few indices for shape \[4, 5\]"),
        (lambda s, b, h, i, j: s + TABLE[h, i, j], ValueError, "too many indices"),
        (lambda s, b, h, i, j: s + TABLE[h, 1:][j], TypeError, "a slice beside a traced index"),
        (lambda s, b, h, i, j: s + TABLE[h, s], TypeError, "indices must be integers, got torch.float32"),
        (lambda s, b, h, i, j: s + TABLE[h, i > j], TypeError, "indices must be integers, got torch.bool"),
        (lambda s, b, h, i, j: TABLE[0, 0].add_(s), ValueError, "cannot change a captured tensor in place"),
        (lambda s, b, h, i, j: i.mul_(0.5), ValueError, "cannot write floats into torch.int32"),
        (lambda s, b, h, i, j: s & i, ValueError, "bitwise_and .* needs integers or bools"),
        (lambda s, b, h, i, j: torch.where(i, s, 0), TypeError, "need a bool condition"),
        (lambda s, b, h, i, j: s.to(torch.complex64), TypeError, "cannot compute in torch.complex64"),
        (lambda s, b, h, i, j: s + TABLE.to("meta")[h, j], ValueError, "captured tensor must be on cpu"),
        (lambda s, b, h, i, j: sum(x[j] for x in MANY), ValueError, "may read 8 tensors in all, got 9"),
    ],
)
def test_a_function_that_cannot_be_traced(score_mod, error, message):
    with pytest.raises(error, match=message):
        traced(score_mod)
    assert torch._C._len_torch_function_stack() == 0
