"""Modified scores, sinks, an LSE and dropout on the inputs that flash kernels get wrong."""

import pytest
import torch

import keen_attn as ka
from oracles.modified import dropout_factors, oracle
from scored_problems import seed_after
from softmax_oracle import BF16, CASES, FP16, LIMITS, errors
from softmax_oracle import oracle as plain_oracle
from softmax_problems import precisions

LENGTH = 384
FEATURES = ["softcap", "alibi", "bias", "table", "sink", "lse", "dropout"]
FEATURES += ["softcap+sink+dropout", "bias+lse+dropout"]
# fp32 cannot hold a huge score plus a small term. In the others, the true `dq` cancels to almost nothing.
EXEMPT = {("alibi", "logits_1e7_exact"), ("alibi", "zero_covariance"), ("dropout", "tied_same_kv")}
PAIRS = [(x, case) for x in FEATURES for case in CASES if not any((y, case) in EXEMPT for y in x.split("+"))]


def check_hard_case(site, features, case, dtype, dim=64):
    features, inputs, generator = (
        features.split("+"),
        CASES[case](LENGTH, dim, dtype),
        torch.Generator().manual_seed(0),
    )
    distance = (torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]).abs()
    keywords, given, steps, tables = {}, {}, [], {}
    if "softcap" in features:
        keywords["softcap"] = 50
        steps.append(lambda s: 50 * torch.tanh(s / 50))
    if "bias" in features:  # of zeros, so that the case stays as hard as it is
        tables["bias"] = torch.zeros(LENGTH, LENGTH, device=site.device, requires_grad=True)
    if "table" in features:
        table = torch.zeros(2 * LENGTH, device=site.device, requires_grad=True)
        keywords["score_mod"] = lambda s, b, h, i, j: s + table[j - i + LENGTH]
    if "alibi" in features:
        keywords["score_mod"] = lambda s, b, h, i, j: s - (i - j).abs() / 16
        steps.append(lambda s: s - distance / 16)
    if "sink" in features:
        tables["sink"], given["sink"] = torch.full((1,), 6.0, device=site.device, requires_grad=True), 6.0
    if "lse" in features:
        keywords["return_lse"], given["dlse"] = True, torch.randn(LENGTH, 1, generator=generator)
    if "dropout" in features:
        keywords["dropout_p"] = 0.125
        given["keep"] = dropout_factors(seed_after(site, 0), 0.125, 0, 1, LENGTH, LENGTH)[0]
    truth = oracle(*inputs, *steps, **given)
    # Where the plain gradients cancel to zero, these may too. They then count against their gross size.
    plain = plain_oracle(*inputs)
    dust = zip(truth["grads"], plain["gross"], strict=True)
    reference = plain | {
        "grads": [x * (x.norm() > 1e-12 * gross or not plain["spread"]) for x, gross in dust]
    }

    for precision in precisions(site):
        *leaves, dout = (x.to(site.device)[None, None].requires_grad_() for x in inputs)
        torch.manual_seed(0)
        results = ka.attention(*leaves, **keywords, **tables, precision=precision, backend=site.backend)
        douts = (dout, given["dlse"].to(site.device).view(1, 1, -1)) if "lse" in features else dout
        leaves += [table] if "table" in features else tables.values()
        grads = [x.cpu() for x in torch.autograd.grad(results, leaves, douts)]
        out = results[0] if "lse" in features else results
        assert_within_limit(out.detach()[0, 0].cpu(), truth["out"], dtype)
        assert max(errors([x[0, 0] for x in grads[:3]], reference, dtype)) <= LIMITS[dtype]
        if "bias" in features and reference["grads"][1].any():
            assert_within_limit(grads[3], truth["dscores"], dtype)
        if "table" in features and reference["grads"][1].any():
            sums = [truth["dscores"].diagonal(x).sum() for x in range(-LENGTH, LENGTH)]
            assert_within_limit(grads[3], torch.stack(sums), dtype)
        if "sink" in features:  # one sum of terms of either sign, which may cancel by chance
            terms = truth["pulls"].norm()
            assert_within_limit(grads[3], truth["dsink"].view(1), dtype, terms)


def assert_within_limit(got, want, dtype, size=0):
    """A truth below the smallest normal number is measured against that number."""
    floor = torch.finfo(got.dtype).tiny * want.numel() ** 0.5
    assert (got.double() - want).norm() <= LIMITS[dtype] * max(want.norm(), size, floor)


@pytest.mark.parametrize(("features", "case"), PAIRS)
def test_hard_inputs_with_modified_scores(site, features, case):
    check_hard_case(site, features, case, BF16)


@pytest.mark.parametrize("case", ["logits_1e2", "saturated_deep", "sink", "v_offset", "k_offset"])
@pytest.mark.parametrize("features", ["table", *FEATURES[-2:]])
def test_hard_fp16_inputs_with_modified_scores(site, features, case):
    check_hard_case(site, features, case, FP16, 128)
