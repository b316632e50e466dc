"""`attn_implementation="keen"` against the stock implementations, on real models."""

import pytest
import torch

import keen_attn as ka
from override_tools import passes  # noqa: F401
from sites import CPU
from watcher import Watcher

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402

from behaviour.transformers_models import *  # noqa: E402, F403
from behaviour.transformers_models import t5  # noqa: E402
from keen_attn.integrations.transformers import attention, register  # noqa: E402
from transformers_problems import (  # noqa: E402
    assert_same,
    batch,
    build,
    checkpointed_graph,
    each_alone,
    generated,
    gradients,
    keen_twin,
    results,
)

DECODERS = ["llama", "mistral", "qwen2", "llama4_text"]


@pytest.fixture(autouse=True)
def no_handover():
    """This backend refuses to pass a call to SDPA, so parity is never SDPA's with itself."""
    register(backend="torch")


@pytest.fixture
def site():
    return CPU


def test_pretrained_gpt2():
    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["A river runs down from the hills and meets the sea at", "Two and two make"]
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="keen")
    got = results(model, inputs), generated(model, inputs)
    model.set_attn_implementation("eager")
    assert_same(got[0], results(model, inputs), 1e-3)
    assert_same(got[1], generated(model, inputs))


def test_pretrained_dinov2():
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="keen")
    image = torch.randn(2, 3, 70, 84, generator=torch.Generator().manual_seed(0))

    def run():
        out = model(image).last_hidden_state
        return {"out": out} | gradients(model, out)

    got = run()
    register(backend="cute")
    with pytest.raises(ka.UnsupportedError, match="need a CUDA device"):
        run()
    model.set_attn_implementation("eager")
    assert_same(got, run(), 1e-3)


@pytest.mark.parametrize("layout", ["whole", "left", "right", "holes"])
@pytest.mark.parametrize("family", [*DECODERS, "modernbert"])
def test_training(family, layout):
    stock = build(family)
    assert_same(results(keen_twin(stock), batch(layout)), results(stock, batch(layout)))


@pytest.mark.parametrize("layout", ["whole", "holes"])
@pytest.mark.parametrize(  # some releases cannot give Llama 4 a static cache at all
    ("family", "cache"),
    [(name, "dynamic") for name in DECODERS] + [(name, "static") for name in DECODERS[:3]],
)
def test_generate(family, layout, cache):
    stock, inputs = build(family).eval(), batch(layout) | {"cache_implementation": cache}
    assert_same(generated(keen_twin(stock), inputs), generated(stock, inputs))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", [*DECODERS, "gpt2", "bert"])
def test_packed_positions_keep_documents_apart(family, use_cache):
    stock, inputs = build(family), batch("packed")
    assert_same(results(keen_twin(stock), inputs, use_cache=use_cache), each_alone(stock, inputs))


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_packed_positions_beside_padding(family):
    stock, inputs = build(family), batch("packed with holes")
    assert_same(results(keen_twin(stock), inputs), each_alone(stock, inputs))


def test_one_row_of_packed_positions_beside_a_mask(fresh_compiler):
    stock, ids = build("llama", num_hidden_layers=1), batch("whole")["input_ids"]
    model, positions = keen_twin(stock), torch.cat([torch.arange(7), torch.arange(12)])[None]
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
    apart = torch.cat([stock(part).logits for part in ids.split([7, 12], 1)], 1)
    assert_same({"logits": model(**inputs).logits}, {"logits": apart})
    with pytest.raises(RuntimeError, match="expand them to the batch"):
        torch.compile(model, fullgraph=True, backend="aot_eager")(**inputs)


@pytest.mark.parametrize("extra", ["nothing", "offsets", "a mask of ones", "a static cache", "dropout"])
def test_the_flattening_collator(extra):
    stock, ids = build("qwen2"), batch("whole")["input_ids"][0]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=extra == "offsets")
    inputs = collate([{"input_ids": part.tolist()} for part in ids.split([7, 1, 11])])
    model = keen_twin(stock)
    if extra == "a mask of ones":
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    elif extra == "a static cache":
        inputs["past_key_values"] = transformers.StaticCache(model.config, 30)
    elif extra == "dropout":
        model = build("qwen2", "keen", attention_dropout=1e-12)
    apart = torch.cat([stock(part[None]).logits for part in ids.split([7, 1, 11])], 1)
    assert_same({"logits": model(**inputs).logits}, {"logits": apart})


def test_a_packed_continuation_keeps_the_cache_for_its_first_document():
    stock, ids = build("mistral"), batch("whole")["input_ids"]
    model, positions = keen_twin(stock), torch.cat([torch.arange(8, 12), torch.arange(7)])[None]
    cache = model(ids[:, :8]).past_key_values
    got = model(ids[:, 8:], position_ids=positions, past_key_values=cache).logits
    apart = torch.cat([stock(part).logits for part in ids.split([12, 7], 1)], 1)
    assert_same({"logits": got}, {"logits": apart[:, 8:]})


def test_positions_that_skip_ahead_begin_no_document():
    stock, inputs = build("llama"), batch("whole") | {"position_ids": torch.arange(19)[None] ** 2}
    assert_same(results(keen_twin(stock), inputs, use_cache=True), results(stock, inputs, use_cache=True))


def test_a_graph_finds_documents_beside_a_cache(fresh_compiler):
    stock, inputs = build("llama", num_hidden_layers=1), batch("packed")
    model = keen_twin(stock)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert_same(results(model, inputs, use_cache=True), each_alone(stock, inputs))


@pytest.mark.parametrize("family", ["mistral", "llama4_text", "modernbert"])
def test_offsets_keep_documents_apart(family):
    stock, ids = build(family), batch("whole")["input_ids"][:1]
    offsets = torch.tensor([0, 7, 7, 19], dtype=torch.int32)
    model = keen_twin(stock)
    got = model(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=12).logits
    apart = torch.cat([stock(part).logits for part in ids.split([7, 12], 1)], 1)
    assert_same({"logits": got}, {"logits": apart})
    with pytest.raises(ValueError, match="cu_seq_lens_q must end within the 19 tokens, got 38"):
        model(ids, cu_seq_lens_q=2 * offsets)


@pytest.mark.parametrize("second", [5, 44], ids=["fewer tokens than patches", "as many"])
def test_the_offsets_of_texts_leave_an_image_whole(second):
    text = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.15}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    vision["initializer_range"] = 0.15
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=1)
    torch.manual_seed(0)
    stock = transformers.Qwen2VLForConditionalGeneration(config)
    ids = torch.randint(2, 97, (1, 20 + second))
    ids[0, 2:18] = 1
    image = {"pixel_values": torch.randn(64, 24), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    positions = torch.cat([torch.arange(20), torch.arange(second)]).expand(3, 1, -1)
    offsets = torch.tensor([0, 20, 20 + second], dtype=torch.int32)
    got = keen_twin(stock)(ids, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, **image)
    apart = (
        stock(ids[:, :20], position_ids=positions[..., :20], **image).logits,
        stock(ids[:, 20:], position_ids=positions[..., 20:]).logits,
    )
    assert_same({"logits": got.logits}, {"logits": torch.cat(apart, 1)})


def test_an_overlay_beside_a_cache_stays_within_documents():
    config, positions = build("llama", "keen").config, batch("packed")["position_ids"]
    arguments = config, torch.empty(3, 19, 0), None, transformers.DynamicCache(), positions
    got = masking_utils.create_causal_mask(*arguments, or_mask_function=lambda b, h, q, k: k == q + 1)
    documents = (positions == 0).cumsum(1)
    same = documents[:, None, :, None] == documents[:, None, None]
    assert torch.equal(got, same & torch.ones(19, 19, dtype=torch.bool).tril(1))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("overlay", ["or_mask_function", "and_mask_function", "block_sequence_ids"])
def test_overlays_keep_their_pattern(overlay, packed):
    blocks = torch.tensor([-1, 0, 0, -1, 1, 0, 1] + [-1] * 12).expand(3, -1)
    value = blocks if overlay == "block_sequence_ids" else lambda b, h, q, k: k % 3 == 0
    positions = batch("packed")["position_ids"] if packed else None
    got, wanted = (
        masking_utils.create_causal_mask(
            build("llama", name).config, torch.empty(3, 19, 0), None, None, positions, **{overlay: value}
        )
        for name in ("keen", "sdpa")
    )
    assert torch.equal(got, wanted)


def test_a_given_boolean_mask():
    mask = (torch.rand(3, 1, 19, 19) < 0.5) | torch.eye(19, dtype=torch.bool)
    stock, inputs = build("llama"), batch("whole") | {"attention_mask": mask}
    assert_same(results(keen_twin(stock), inputs), results(stock, inputs))


@pytest.mark.parametrize("layout", ["whole", "left", "packed"])
@pytest.mark.parametrize("family", ["qwen2", "llama4_text"])
def test_masks_take_linear_memory_and_no_host_read(family, layout):
    """Fake tensors hold no values, so reading one raises."""
    length = 2**14
    with torch.device("meta"):
        model = build(family, "keen", max_position_embeddings=length)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), Watcher() as watcher:
        inputs = batch(layout, length, "meta")
        model(**inputs, use_cache=False).logits.sum().backward()
    assert length < watcher.largest < length**2 // 16


def test_one_graph_with_checkpointing_serves_every_length(fresh_compiler):
    stock = build("qwen2")
    model = checkpointed_graph(keen_twin(stock), dynamic=True, backend="eager")
    for length, stance in ((19, "default"), (23, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_same(results(model, batch("packed", length)), results(stock, batch("packed", length)))


def test_generate_compiles_its_steps_over_a_static_cache(fresh_compiler):
    stock, inputs = build("mistral", num_hidden_layers=1).eval(), batch("left")
    config = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True  # otherwise only on a GPU
    options = {"cache_implementation": "static", "compile_config": config, "disable_compile": False}
    model = keen_twin(stock)
    assert_same(generated(model, inputs, **options), generated(stock, inputs))
    assert hasattr(model, "_compiled_call")


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_caps_and_sinks_in_packed_documents(family):
    stock = build(family, "eager")
    model = keen_twin(stock)
    assert_same(results(model, batch("packed")), each_alone(stock, batch("packed")))
    ids, offsets = batch("whole")["input_ids"][:1], torch.tensor([0, 7, 19], dtype=torch.int32)
    apart = torch.cat([stock(part).logits for part in ids.split([7, 12], 1)], 1)
    assert_same({"logits": model(ids, cu_seq_lens_q=offsets).logits}, {"logits": apart})
    stock, inputs = (
        build(family, "eager", sliding_window=19),
        batch("packed with holes"),
    )  # windows count holes
    assert_same(results(keen_twin(stock), inputs), each_alone(stock, inputs))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "t5"])
def test_generate_with_modified_scores(family, cache):
    stock = (t5(0.0) if family == "t5" else build(family, "eager")).eval()
    inputs = batch("holes") | {"cache_implementation": cache}
    assert_same(generated(keen_twin(stock), inputs), generated(stock, inputs))


def test_one_graph_has_a_cap_sinks_and_dropout(fresh_compiler):
    stock = build("gemma2", "eager", num_hidden_layers=1, attention_dropout=0.25)
    sinks = {"s_aux": torch.arange(4.0)}
    model, compiled = (
        keen_twin(stock),
        checkpointed_graph(keen_twin(stock), dynamic=True, backend="aot_eager"),
    )

    def seeded(model, length):
        torch.manual_seed(0)
        return results(model, batch("left", length), **sinks)

    for length, stance in ((19, "default"), (23, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_same(seeded(compiled, length), seeded(model, length))


@pytest.mark.parametrize("runner", ["ours", "SDPA"])
@pytest.mark.parametrize("mask", ["none", "padding", "packed and padded", "boolean", "additive"])
def test_a_position_bias_beside_each_mask(mask, runner, monkeypatch):
    """On a GPU, fp32 takes the second way."""
    if runner == "SDPA":
        register()
        monkeypatch.setattr(attention, "_suits_sdpa", lambda *_: True)
        monkeypatch.setattr("keen_attn.ops.sdpa._left_to_pytorch", lambda *_: ["fp32"])
    stock = build("llama", num_hidden_layers=1)
    inputs = batch({"padding": "holes", "packed and padded": "packed with holes"}.get(mask, "whole"))
    seen = torch.ones(3, 1, 19, 19, dtype=torch.bool).tril()
    if mask == "packed and padded":
        documents = ((inputs["position_ids"] == 0) * inputs["attention_mask"]).cumsum(1)
        seen &= documents[:, None, :, None] == documents[:, None, None]
    real = inputs.get("attention_mask", torch.ones(3, 19)).bool()
    added = torch.randn(3, 1, 19, 19) * (mask == "additive")
    added = added.masked_fill(~(seen & real[:, None, None]), torch.finfo().min)
    inputs |= {"boolean": {"attention_mask": seen}, "additive": {"attention_mask": added}}.get(mask, {})
    bias = torch.randn(1, 4, 19, 19, requires_grad=True)

    def run(model, **keywords):
        logits = model(**inputs | keywords, use_cache=False).logits[real]
        return {"logits": logits, "bias": torch.autograd.grad(logits.sin().sum(), bias)[0]}

    assert_same(run(keen_twin(stock), position_bias=bias), run(stock, attention_mask=added + bias))


def test_a_layer_that_adds_keys_cannot_keep_a_windows_mask():
    """DeepSeek-V4 does so, and extends only a mask that is a tensor."""
    config = build("mistral", "keen").config
    mask = masking_utils.create_sliding_window_causal_mask(config, torch.empty(1, 19, 0), None, None)
    q, k = torch.ones(1, 2, 19, 8), torch.ones(1, 2, 23, 8)
    with pytest.raises(ka.UnsupportedError, match="23 keys and a mask for 19"):
        transformers.AttentionInterface()["keen"](None, q, k, k, mask)


def test_a_batch_shares_one_set_of_queries():
    q, k, attend = torch.randn(1, 2, 4, 8), torch.randn(3, 2, 7, 8), transformers.AttentionInterface()
    got, wanted = (attend[name](None, q, k, k, None, is_causal=False)[0] for name in ("keen", "sdpa"))
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"sinks": torch.zeros(3, 4, 19, 1)}, "sinks .*not for each token"),
        ("llama", {"score_temperature": 2.0}, "score_temperature .*unknown"),
        ("llama", {"output_attentions": True}, "output_attentions"),
        ("llama", {"cu_seq_lens_q": torch.tensor([0, 57])}, "needs a batch of 1 .* got a batch of 3"),
        ("glm_moe_dsa", {}, "use_sparse_kernels"),
    ],
)
def test_no_option_is_ignored(family, options, message):
    register()
    with pytest.raises(ka.UnsupportedError, match=message):
        build(family, "keen")(**batch("whole"), **options)


def test_a_model_with_its_own_attention_cannot_run_unmasked():
    config = transformers.BloomConfig(vocab_size=97, hidden_size=16, n_layer=1, n_head=2)
    model = transformers.AutoModel.from_config(config, attn_implementation="keen")
    with pytest.raises(ka.UnsupportedError, match="computes with its attention mask"):
        model(**batch("whole"))


def test_bad_options():
    with pytest.raises(ValueError, match="backend must be .* got 'fast'"):
        register(backend="fast")
    with pytest.raises(ValueError, match="precision must be .* got 'low'"):
        register(precision="low")
