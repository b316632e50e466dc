"""transformers models whose own code needs more than the attention interface."""

import pytest
import torch

import keen_attn as ka
from override_tools import passes  # noqa: F401

transformers = pytest.importorskip("transformers")

from keen_attn.integrations.transformers import register  # noqa: E402
from keen_attn.integrations.transformers.visibility import Visibility  # noqa: E402
from transformers_problems import assert_same, batch, build, generated, gradients, keen_twin, results  # noqa: E402


@pytest.fixture(autouse=True)
def registered():
    register(backend="torch")
    yield
    register()


@pytest.fixture(scope="module")
def gemma4():
    sizes = {"head_dim": 16, "global_head_dim": 16, "num_key_value_heads": 2, "sliding_window": 5}
    sizes |= {"vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8, "num_hidden_layers": 4}
    layers = ["sliding_attention", "full_attention"] * 2
    return build("gemma4_text", num_kv_shared_layers=2, layer_types=layers, **sizes).eval()


@pytest.mark.parametrize("layout", ["whole", "packed"])
@pytest.mark.parametrize("kept", [0, 4])
def test_layers_that_share_keys_keep_their_last_queries(gemma4, layout, kept):
    models = keen_twin(gemma4), gemma4
    assert_same(*(results(model, batch(layout), logits_to_keep=kept) for model in models))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_layers_that_share_keys_generate(gemma4, cache):
    models = keen_twin(gemma4), gemma4
    assert_same(*(generated(model, batch("left"), cache_implementation=cache) for model in models))


def test_a_mask_gives_no_other_slice():
    seen = Visibility(causal=True)
    for cut in (
        lambda: seen[:, :, :3, :],
        lambda: seen[:, :, 2:, :],
        lambda: seen[:, :, :, -3:],
        lambda: seen[0],
    ):
        with pytest.raises(ka.UnsupportedError, match="computes with its attention mask"):
            cut()


TOWERS = {
    "qwen2_vl": ("Qwen2VisionTransformerPretrainedModel", {"embed_dim": 32}),
    "qwen2_5_vl": (
        "Qwen2_5_VisionTransformerPretrainedModel",
        {"window_size": 8, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": ("Qwen3VLVisionModel", {"num_position_embeddings": 16, "deepstack_visual_indexes": []}),
}


@pytest.mark.parametrize("family", TOWERS)
def test_a_vision_tower_makes_one_call_for_each_layer(family, passes):  # noqa: F811
    name, sizes = TOWERS[family]
    sizes = sizes | {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
    config = transformers.AutoConfig.for_model(family, vision_config=sizes).vision_config
    config.initializer_range = 0.15
    torch.manual_seed(0)
    stock = getattr(getattr(getattr(transformers.models, family), f"modeling_{family}"), name)(config)
    grids = torch.tensor([[1, 8, 6], [2, 4, 4], [1, 2, 10]])
    patches = torch.randn(100, 3 * 2 * 2 * 2)

    def run(model, **keywords):
        out = model(patches, grids, **keywords).pooler_output
        return {"out": out} | gradients(model, out)

    texts = torch.tensor([0, 3, 9])  # which a whole model hands to its tower too
    assert_same(run(keen_twin(stock), cu_seq_lens_q=texts, cu_seq_lens_k=texts), run(stock))
    assert passes == ["forward"] * 2 + ["backward"] * 2


def test_a_model_with_a_class_for_each_implementation_says_what_to_do():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    config = transformers.SamVisionConfig(**sizes)
    with pytest.raises(
        ka.UnsupportedError, match='SamVisionAttention does not .*"sdpa", and call ka.override_sdpa'
    ):
        transformers.SamVisionModel._from_config(config, attn_implementation="keen")
    assert transformers.SamVisionModel._from_config(config, attn_implementation="sdpa").vision_encoder.layers


def test_a_stray_keyword_can_be_let_through():
    stock, inputs = build("llama"), batch("whole") | {"task_ids": torch.zeros(3)}
    with pytest.raises(ka.UnsupportedError, match="task_ids .*ignore_keywords"):
        results(keen_twin(stock), inputs)
    register(ignore_keywords=["task_ids"])
    assert_same(results(keen_twin(stock), inputs), results(stock, inputs))
    with pytest.raises(TypeError, match="ignore_keywords must be a list of names, got 'task_ids'"):
        register(ignore_keywords="task_ids")
    with pytest.raises(ValueError, match="must not name sinks"):
        register(ignore_keywords=["sinks"])


def test_a_model_that_knows_only_eager_attention_goes_by_its_mask():
    """BridgeTower marks its layers for images as causal, and gives them no mask."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 2}
    text = sizes | {"num_attention_heads": 2, "intermediate_size": 48, "vocab_size": 97}
    vision = sizes | {"image_size": 16, "patch_size": 4}
    config = transformers.BridgeTowerConfig(text_config=text, vision_config=vision, **text)
    torch.manual_seed(0)
    stock = transformers.BridgeTowerModel(config).eval()
    inputs = batch("right") | {"pixel_values": torch.randn(3, 3, 16, 16)}
    model = keen_twin(stock)
    assert model.config._attn_implementation == "keen"
    assert_same(*({"": each(**inputs).image_features} for each in (model, stock)))
