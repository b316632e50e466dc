"""transformers models on the kernels, in strict mode. In bf16 they are as near fp32 as the stock ones."""

import contextlib

import pytest
import torch

import keen_attn as ka
from override_tools import passes  # noqa: F401
from sites import GPU

pytest.importorskip("transformers")

from behaviour.transformers_models import *  # noqa: E402, F403
from keen_attn.integrations.transformers import register, use_sparse_kernels  # noqa: E402
from transformers_problems import (  # noqa: E402
    assert_as_near_as_stock,
    batch,
    build,
    checkpointed_graph,
    keen_twin,
    results,
)

pytestmark = pytest.mark.gpu

DEVICE, BACKEND, LENGTH = "cuda", "cute", 300
WIDE = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.05}
DECODERS = {"llama": WIDE, "qwen2": WIDE | {"sliding_window": 70}}
DSA = {"hidden_size": 256, "num_attention_heads": 64, "num_key_value_heads": 64, "initializer_range": 0.05}
DSA |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_topk": 128}
dsa_families = pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v32"])


@pytest.fixture(autouse=True)
def strict():
    register(backend=BACKEND)


@pytest.fixture
def site():
    return GPU


def training(layout):
    return lambda model: results(model, batch(layout, LENGTH, DEVICE))


def decoding(cache):
    """Every model is made to generate the same tokens, so that rounding cannot part their ways."""

    def run(model):
        out = model.eval().generate(
            **batch("left", LENGTH, DEVICE),
            max_new_tokens=5,
            prefix_allowed_tokens_fn=lambda row, ids: [len(ids) % 90 + 2],
            cache_implementation=cache,
            disable_compile=True,
            return_dict_in_generate=True,
            output_logits=True,
        )
        return {"logits": torch.stack(out.logits)}

    return run


def sparse(model):
    return use_sparse_kernels(model, BACKEND, BACKEND)


@contextlib.contextmanager
def no_host_read():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("layout", ["whole", "left", "right", "holes", "packed"])
@pytest.mark.parametrize("family", DECODERS)
def test_training(family, layout):
    assert_as_near_as_stock(build(family, **DECODERS[family]), keen_twin, training(layout))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", DECODERS)
def test_generate(family, cache):
    assert_as_near_as_stock(build(family, **DECODERS[family]), keen_twin, decoding(cache))


@pytest.mark.parametrize("layout", ["left", "packed"])
def test_lora_compiled_and_checkpointed(layout, fresh_compiler):
    peft = pytest.importorskip("peft")

    def convert(model):
        model.set_attn_implementation("keen")
        return checkpointed_graph(model)

    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    assert_as_near_as_stock(peft.get_peft_model(build("llama", **WIDE), config), convert, training(layout))


def test_a_training_step_never_waits_for_the_gpu():
    model, inputs = build("qwen2", "keen", **WIDE).to(DEVICE, torch.bfloat16), batch("left", LENGTH, DEVICE)
    first = model(**inputs, use_cache=False).logits
    first.sum().backward()
    with no_host_read():
        second = model(**inputs, use_cache=False).logits
        second.sum().backward()
    assert torch.equal(first, second)


def test_strict_mode_refuses_fp32():
    with pytest.raises(ka.UnsupportedError, match="float32"):
        build("llama", "keen").to(DEVICE)(**batch("whole", device=DEVICE))


@dsa_families
@pytest.mark.parametrize("layout", ["whole", "left"])
def test_dsa_training(family, layout):
    assert_as_near_as_stock(build(family, **DSA), sparse, training(layout))


@dsa_families
def test_dsa_generate(family):
    assert_as_near_as_stock(build(family, **DSA), sparse, decoding("dynamic"))
