"""Small diffusers models with random weights, beside their stock attention."""

import copy

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from torch.nn.attention import SDPBackend, sdpa_kernel

import keen_attn as ka
from keen_attn.integrations.diffusers import register
from scored_problems import assert_near, normal

BF16 = torch.bfloat16


def flux():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    inputs = {"hidden_states": torch.randn(2, 24, 4), "encoder_hidden_states": torch.randn(2, 7, 8)}
    inputs |= {"pooled_projections": torch.randn(2, 8), "timestep": torch.rand(2)}
    inputs |= {"img_ids": torch.rand(24, 3) * 9, "txt_ids": torch.zeros(7, 3)}
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes), inputs


def wan():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "in_channels": 4, "out_channels": 4}
    sizes |= {"text_dim": 8, "freq_dim": 8, "ffn_dim": 32, "rope_max_seq_len": 16}
    inputs = {"hidden_states": torch.randn(2, 4, 2, 6, 8), "encoder_hidden_states": torch.randn(2, 7, 8)}
    return diffusers.WanTransformer3DModel(num_layers=1, **sizes), inputs | {"timestep": torch.rand(2)}


def vae():
    model = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)
    return model, {"sample": torch.randn(2, 3, 6, 6)}


def step(model, inputs, site):
    """The output, and all the weights' gradients in one vector. The kernels need autocast."""
    with torch.autocast(site.device, BF16, enabled=site.backend == "cute"):
        out = model.to(site.device)(**{name: x.to(site.device) for name, x in inputs.items()}).sample
    grads = torch.autograd.grad(out.square().sum(), list(model.parameters()))
    return out, torch.cat([x.flatten() for x in grads])


def assert_as_stock(results, stock, inputs, site):
    """Within fp32's rounding of an fp32 model, or as near to it as the stock model is under autocast."""
    exact = step(stock, inputs, site._replace(backend="torch"))
    # With cuDNN 9.19, Flux's gradients are NaN whenever freed memory holds NaN.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        rounded = step(stock, inputs, site)
    for got, theirs, want in zip(results, rounded, exact, strict=True):
        assert (got - want).norm() <= 2 * (theirs - want).norm() + 1e-5 * want.norm()


@pytest.mark.parametrize("build", [flux, wan])
def test_a_diffusion_transformer_takes_the_backend(site, passes, build):
    register(backend=site.backend)
    torch.manual_seed(0)
    stock, inputs = build()
    (model := copy.deepcopy(stock)).set_attention_backend("keen")
    assert_as_stock(step(model, inputs, site), stock, inputs, site)
    assert passes == ["forward"] * 2 + ["backward"] * 2


def test_a_vae_takes_the_override(site, passes):
    torch.manual_seed(0)
    model, inputs = vae()
    with ka.override_sdpa(backend=site.backend):
        results = step(model, inputs, site)
    assert_as_stock(results, model, inputs, site)
    assert passes == ["forward"] * 2 + ["backward"] * 2


def test_the_backend_masks_keys_as_the_native_one_does(site, passes):
    register(backend=site.backend)
    q, k, v = normal(site, 3, 2, 20, 4, 64, dtype=BF16, learns=False)
    options = {"attn_mask": normal(site, 2, 20, learns=False) > -1, "scale": 0.2}
    with attention_backend("keen"):
        assert_near(
            dispatch_attention_fn(q, k, v, **options),
            dispatch_attention_fn(q.double(), k.double(), v.double(), **options, backend="native"),
            BF16,
        )
        with pytest.raises(ka.UnsupportedError, match="return_lse"):
            dispatch_attention_fn(q, k, v, attention_kwargs={"return_lse": True})
        with pytest.raises(ka.UnsupportedError, match="context parallelism"):
            dispatch_attention_fn(q, k, v, parallel_config=object())
    assert passes == ["forward"]
