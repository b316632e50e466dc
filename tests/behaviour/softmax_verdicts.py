"""Which heads the anchored backward redoes, and that all are right afterwards."""

import pytest
import torch

import keen_attn as ka
from behaviour.softmax_precision import assert_within_limits, dtypes
from keen_attn.kernels.launch.softmax import tally_verdicts
from sites import offsets
from softmax_oracle import BF16, CASES, oracle


def outlying_anchor(length, dim, dtype, seed):
    """Key 0 is every row's maximum, by a hair. It alone lacks the keys' offset, which no query sees."""
    q, k, v, dout = CASES["normal"](length, dim, dtype, seed)
    q /= 8
    q[:, :2], k[:, 0], k[:, 1] = q.new_tensor([0, 1]), 512, 0
    k[0, :2] = k.new_tensor([0, 0.6 * dim**0.5])
    return q, k, v, dout


BUILDERS = CASES | {"outlying_anchor": outlying_anchor}


def check(site, names, length, dim, dtype, group=1, masked=None):
    """A packed sequence for each list of `names`, and a key head for each name. Returns the tally."""
    heads = [[BUILDERS[name](length, dim, dtype, i) for i, name in enumerate(own)] for own in names]
    q, k, v, dout = (torch.cat([torch.stack([x[i] for x in own], 1) for own in heads]) for i in range(4))
    q, dout = (x.repeat_interleave(group, 1) for x in (q, dout))
    leaves = [x.to(site.device).requires_grad_() for x in (q, k, v)]
    whole = torch.tensor([0, length], device=site.device).expand(len(q), 1, 2)
    with tally_verdicts(site.device) as tally:
        if masked == "boolean":
            padded = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in leaves)
            mask = torch.ones(length, length, dtype=torch.bool, device=site.device)
            out = ka.attention(*padded, mask=mask, backend=site.backend).transpose(1, 2).flatten(0, 1)
        else:
            cu, mask = offsets([length] * len(names), site.device), masked and ka.Intervals(whole)
            out = ka.attention_packed(*leaves, cu, mask=mask, backend=site.backend)
        results = [x.detach().cpu() for x in (out, *torch.autograd.grad(out, leaves, dout.to(site.device)))]
    for b, own in enumerate(heads):
        for h, (rows, keys, values, douts) in enumerate(own):
            found = (x.unflatten(0, (-1, length))[b].unflatten(1, (len(own), -1))[:, h] for x in results)
            truth = oracle(rows.repeat(group, 1), keys, values, douts.repeat(group, 1))
            assert_within_limits([x.transpose(0, 1).flatten(0, 1) for x in found], truth, dtype)
    return tally.tolist()


@dtypes
@pytest.mark.parametrize("dim", [32, 64, 80, 128, 192, 256, 512])
def test_only_the_heads_that_need_it_are_redone(site, dim, dtype):
    names = [["normal", "outlying_anchor"], ["sink", "k_offset"], ["tied_same_kv", "saturated_deep"]]
    assert check(site, names, 200, dim, dtype) == [4, 1, 1]


@pytest.mark.parametrize("masked", [None, "intervals", "boolean"])
def test_redoing_groups_of_heads(site, masked, each_grouping):
    names = [["tied_same_kv", "normal"], ["normal", "outlying_anchor"]]
    assert check(site, names, 140, 128, BF16, group=2, masked=masked) == [4, 2, 2]
