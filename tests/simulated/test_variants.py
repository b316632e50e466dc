"""A variant's weighting, layout and dtypes are independent, also in ways that no public function uses."""

# ruff: noqa: F811
import pytest
import torch
import torch.nn.functional as F

from keen_attn.kernels.launch import hstu, softmax
from keen_attn.kernels.specs.variant import Variant
from keen_attn.masks import FlatMask
from keen_attn.options import HstuOptions, SoftmaxOptions
from simulator.fixtures import simulation  # noqa: F401
from sites import offsets

pytestmark = pytest.mark.parametrize("simulation", ["sm_90a", "sm_120a", "sm_100a"], indirect=True)

BF16 = ("bfloat16", "bfloat16")
SOFTMAX = SoftmaxOptions(None, None, None, FlatMask(), None, False, "cute")


def draw(dtypes):
    """Two sequences of 70 queries and 160 keys, as `[B, H, S, D]`."""
    generator, shapes = torch.Generator().manual_seed(0), ((70, 0), (160, 0), (160, 1))
    return [torch.randn(2, 2, n, 64, generator=generator).to(getattr(torch, dtypes[i])) for n, i in shapes]


def packed(x):
    return x.transpose(1, 2).flatten(0, 1)


def run(launcher, simulation, variant, options, **tensors):
    tensors["out"] = torch.empty(tensors["q"].shape, dtype=getattr(torch, variant.dtypes[1]))
    launcher.prepare(simulation.device, variant, tensors, options)(tensors)
    return tensors["out"].double()


def assert_near(got, want):
    assert (got - want).norm() < 4e-3 * want.norm()


def test_softmax_over_pages(simulation):
    q, k, v = draw(BF16)
    cache = torch.stack([packed(x).unflatten(0, (20, 16)) for x in (k, v)], 1).flip(0)
    pages = {"kv_cache": cache, "page_ids": torch.arange(20).flip(0), "page_indptr": offsets([10] * 2, "cpu")}
    cu = {"cu_seqlens_q": offsets([70] * 2, "cpu"), "cu_seqlens_k": offsets([160] * 2, "cpu")}
    variant = Variant("softmax", BF16, (64, 64), page_size=16)
    out = run(softmax, simulation, variant, SOFTMAX, q=packed(q), **pages, **cu)
    assert_near(out, packed(F.scaled_dot_product_attention(q.double(), k.double(), v.double())))


def test_padded_hstu_with_values_of_another_dtype(simulation):
    q, k, v = draw(dtypes := ("float16", "bfloat16"))
    options = HstuOptions(None, None, FlatMask(), 0.125, 4, False, "cute")
    out = run(hstu, simulation, Variant("silu", dtypes, (64, 64), padded=True), options, q=q, k=k, v=v)
    assert_near(out, F.silu(q.double() @ k.double().mT / 8) @ v.double() / 4)
