"""Modifications of the scores, with each family in the simulator."""

# ruff: noqa: F811
from dataclasses import dataclass

import pytest
import torch

import keen_attn as ka
from behaviour import softcap
from keen_attn.options import SoftmaxOptions
from simulator.fixtures import simulation, site  # noqa: F401
from softmax_oracle import BF16

cute = pytest.importorskip("cutlass.cute")
modifications = pytest.importorskip("keen_attn.kernels.attention.weights.modifications")

pytestmark = pytest.mark.parametrize("simulation", ["sm_90a", "sm_120a", "sm_100a"], indirect=True)


def test_a_soft_cap(site):
    for cap, logits in (2, 1), (50, 60), (1e6, -3):
        softcap.test_caps_below_and_above_the_logits(site, cap, logits)


def bias(batch, head, query, key):
    return (batch * 3 + head * 5 + query * 7 + key) * key % 4


@dataclass(frozen=True)
class ByPlace(modifications.Modification):
    def apply(self, place, scores, scale):
        for i, coordinates in enumerate(place.coordinates(cute.size(scores))):
            scores[i] = scores[i] + cute.Float32(bias(*coordinates)) * (self.value / scale)


def test_each_score_knows_its_coordinates_in_both_passes(site, monkeypatch):
    """A bias has a slope of 1, so the backward needs nothing more. The name is part of the cache's key."""
    monkeypatch.setitem(modifications.MODIFICATIONS, "bias by place", ByPlace)
    monkeypatch.setattr(SoftmaxOptions, "modifications", lambda _: {"bias by place": 1.5})
    monkeypatch.setattr("keen_attn.kernels.launch.softmax.unsupported", lambda *_: [])
    q, k, v = leaves = [x.requires_grad_() for x in softcap.draw(site, 64, BF16)]
    out = ka.attention(*leaves, backend="cute")
    places = torch.meshgrid(*map(torch.arange, (2, 2, 150, 333)), indexing="ij")
    truth = (q.double() @ k.double().mT / 8 + 1.5 * bias(*places)).softmax(-1) @ v.double()
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    results = ((x.detach(), *torch.autograd.grad(x, leaves, dout.to(x))) for x in (out, truth))
    for got, want in zip(*results, strict=True):
        softcap.assert_near(got.double(), want.double(), BF16)
