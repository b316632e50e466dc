"""`keen_attn.compat.kohaku` against the softmax oracle."""

import pytest
import torch

import keen_attn as ka
from keen_attn.compat import kohaku
from keen_attn.ops import softmax_dispatch
from softmax_problems import Padded

SDPAS = [kohaku.scaled_dot_product_attention, kohaku.automatic_scaled_dot_product_attention]


def top_left(site, rows, keys):
    return torch.ones(rows, keys, dtype=torch.bool, device=site.device).tril()


def compare(problem, function, **keywords):
    results = problem.autograd(lambda q, k, v, **_: function(q, k, v, **keywords))
    problem.compare(results, problem.expected())


@pytest.mark.parametrize("lengths", [(70, 70), (40, 100), (100, 40)], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_kohaku_causality_is_top_left(site, lengths, masked):
    problem = Padded(site, 2, *lengths, mask={}, heads=(4, 2), scale=0.2)
    mask = problem.coins(2, 1, *lengths) if masked else None
    problem.options["mask"] = top_left(site, *lengths) & (True if mask is None else mask)
    compare(problem, kohaku.attention, mask=mask, causal=True, scale=0.2, center_keys=masked)


@pytest.mark.parametrize("function", SDPAS)
def test_kohaku_sdpa(site, function):
    problem = Padded(site, 2, 40, 100, mask={"mask": top_left(site, 40, 100)}, heads=(4, 2))
    compare(problem, function, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("function", [kohaku.attention, *SDPAS])
def test_kohaku_asks_for_the_highest_precision(site, function, monkeypatch):
    calls = []
    monkeypatch.setattr(
        softmax_dispatch, "attention", lambda q, k, v, x: calls.append((x.centered, x.backend))
    )
    problem = Padded(site, 1, 20)
    function(problem.q, problem.k, problem.v)
    assert calls == [(True, "auto" if function is SDPAS[1] else site.backend)]


@pytest.mark.parametrize("function", SDPAS)
def test_kohaku_sdpa_adds_a_float_mask(site, function):
    problem = Padded(site, 2, 40, mask="boolean")
    compare(problem, function, attn_mask=problem.options["mask"].float().log())


@pytest.mark.filterwarnings("ignore::keen_attn.FallbackWarning", "ignore:.*nested tensors")
def test_only_kohakus_automatic_function_falls_back(site):
    x = torch.nested.nested_tensor(list(Padded(site, 2, 20).q))
    with pytest.raises(ka.UnsupportedError, match="nested"):
        SDPAS[0](x, x, x)
    want = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert all(map(torch.equal, SDPAS[1](x, x, x).unbind(), want.unbind()))


def test_kohaku_checks_the_keys_that_causality_drops(site):
    problem = Padded(site, 1, 20, 50)
    with pytest.raises(ValueError, match="mask must broadcast"):
        kohaku.attention(problem.q, problem.k, problem.v, mask=problem.coins(20, 30), causal=True)
    with pytest.raises(ValueError, match="v must have"):
        kohaku.attention(problem.q, problem.k, problem.v[:, :, :30], causal=True)
