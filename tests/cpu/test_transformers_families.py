"""`use_sparse_kernels` on the families beyond GLM and DeepSeek-V3.2, at lengths above their `index_topk`."""

from unittest import mock

import pytest
import torch

import keen_attn as ka
from watcher import Watcher

transformers = pytest.importorskip("transformers")

from dsa_models import ALL, COUNTED, OTHERS, changed, stock_model  # noqa: E402
from keen_attn.integrations.transformers import register, use_sparse_kernels, windowed  # noqa: E402
from transformers_problems import assert_same, batch, build, distances, each_alone, generated, results  # noqa: E402

families = pytest.mark.parametrize("family", OTHERS)
pooling = pytest.mark.parametrize("family", ["glm5_next_text", "deepseek_v4"])
LINEAR = {"layer_types": ["linear_attention", "indexed_attention", "indexed_attention"]}
LINEAR |= {"indexer_types": ["full", "full", "shared"], "linear_head_dim": 8, "linear_num_heads": 2}


def apart(stock, ids, positions, lengths):
    """The logits of a packed row, from one call for each document."""
    parts = zip(ids.split(lengths, -1), positions.split(lengths, -1), strict=True)
    return {"logits": torch.cat([stock(x, position_ids=at, use_cache=True).logits for x, at in parts], 1)}


@families
def test_training(family):
    stock, layout = stock_model(family), "holes"
    model, wanted = changed(stock), results(stock, batch(layout))
    assert_same(results(model, batch(layout)), wanted)
    assert model.state_dict().keys() == stock.state_dict().keys()
    dense = changed(stock, train_indexer="warmup").eval()
    assert distances(results(dense, batch(layout)), wanted)["logits"] > 0.01


@families
@pytest.mark.parametrize(
    ("layout", "options"),
    [("whole", {"num_beams": 2}), ("left", {}), ("left", {"cache_implementation": "static"})],
    ids=str,
)
def test_generate(family, layout, options):
    stock = stock_model(family).eval()
    assert_same(*(generated(model, batch(layout), **options) for model in (changed(stock), stock)))


@pytest.mark.parametrize(
    "family", ["hy_v4_vl_text", "dots3_note_text", "mistral_large4_text", "glm5_next_text", "deepseek_v4"]
)
@pytest.mark.parametrize(("layout", "use_cache"), [("packed", False), ("packed with holes", True)])
def test_packed_positions_keep_documents_apart(family, layout, use_cache):
    """A window counts padding too, so one that is short would see fewer tokens than the document alone."""
    stock = stock_model(
        family, **{"sliding_window": 32} if "holes" in layout and "sliding_window" in OTHERS[family] else {}
    )
    assert_same(results(changed(stock), batch(layout), use_cache=use_cache), each_alone(stock, batch(layout)))


@pytest.mark.parametrize("family", [name for name in ALL if name != "deepseek_v4"])
@torch.no_grad()
def test_any_other_step_begins_a_document_with_no_cache_and_no_mask(family):
    stock, ids = stock_model(family, **LINEAR if "glm5" in family else {}), batch("whole")["input_ids"]
    model, positions = changed(stock), torch.tensor([[*range(2, 9), *range(4, 9), *range(12, 19)]])
    got = model(ids, position_ids=positions, use_cache=False).logits
    assert_same({"logits": got}, apart(stock, ids, positions, [7, 5, 7]))
    for options in ({"use_cache": True}, {"use_cache": False, "attention_mask": torch.ones_like(ids)}):
        got = model(ids, position_ids=positions, **options).logits
        assert_same({"logits": got}, apart(stock, ids, positions, [19]))


@torch.no_grad()
def test_positions_along_several_axes():
    """Each document opens with an image of 2 rows and 3 columns."""
    stock, ids = stock_model("hy_v4_vl_text").eval(), batch("whole")["input_ids"][:1, :18]
    axes = torch.tensor([[0, 0, 0, 0, 0, 0, 3, 4, 5], [0, 0, 0, 1, 1, 1, 3, 4, 5], [0, 1, 2] * 2 + [3, 4, 5]])
    model, packed, text = changed(stock), axes.repeat(1, 2)[:, None], torch.arange(18)[None, None]
    for positions, lengths in [
        (packed, [9, 9]),
        (torch.cat([text % 9, packed]), [9, 9]),
        (torch.cat([text % 6, text.expand(3, 1, 18)]), [6, 6, 6]),
    ]:
        got = model(ids, position_ids=positions, use_cache=False).logits
        assert_same({"logits": got}, apart(stock, ids, positions, lengths))
    cache = model(ids[:, :2], position_ids=packed[..., :2], use_cache=True).cache
    got = model(ids[:, 2:9], position_ids=packed[..., 2:9], cache=cache).logits
    assert_same({"logits": got}, {"logits": stock(ids[:, :9], position_ids=packed[..., :9]).logits[:, 2:]})


@pooling
def test_offsets_keep_pools_apart(family):
    stock, ids = stock_model(family, **LINEAR if "glm5" in family else {}), batch("whole")["input_ids"][:1]
    offsets = torch.tensor([0, 7, 19])
    got = changed(stock)(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    alone = torch.cat([stock(part).logits for part in ids.split([7, 12], 1)], 1)
    assert_same({"logits": got}, {"logits": alone})


@pooling
def test_pools_after_earlier_keys(family):
    stock, ids = stock_model(family).eval(), batch("whole")["input_ids"]
    model = changed(stock)
    cache = model(ids[:, :1], use_cache=True).cache
    got = torch.cat([model(part, cache=cache).logits for part in ids[:, 1:].split([7, 11], 1)], 1)
    assert_same({"logits": got}, {"logits": stock(ids).logits[:, 1:]})
    with pytest.raises(ka.UnsupportedError, match="packed documents only with an empty dynamic cache"):
        model(ids[:, :6], cache=cache, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]))


@pooling
@torch.no_grad()
def test_a_graph_refuses_packed_pools_after_earlier_keys(family, fresh_compiler):
    first = {name: x[:1] for name, x in OTHERS[family].items() if name.endswith("_types")}
    stock = stock_model(family, num_hidden_layers=1, experts_implementation="batched_mm", **first).eval()
    model, ids = changed(stock), batch("whole")["input_ids"]
    compiled = torch.compile(model.forward, fullgraph=True, backend="eager")

    def continued(positions):
        cache = model(ids[:, :7], use_cache=True).cache
        return compiled(ids[:, 7:], cache=cache, position_ids=positions[None]).logits

    assert_same({"logits": continued(torch.arange(7, 19))}, {"logits": stock(ids).logits[:, 7:]})
    with pytest.raises(RuntimeError, match="packed documents only with an empty dynamic cache"):
        continued(torch.arange(12) % 6)


@torch.no_grad()
def test_decoding_copies_only_the_chosen_pools():
    stock = stock_model("deepseek_v4", index_n_heads=1, index_head_dim=8).eval()
    model, ids = changed(stock), batch("whole", 802)["input_ids"][:2]
    cache = model(ids[:, :801], use_cache=True).cache
    with mock.patch.object(windowed, "sparse_mla", wraps=ka.sparse_mla) as attend:
        model(ids[:, 801:], cache=cache)
    assert len(attend.call_args_list[0].args[1]) == 2 * (
        stock.config.sliding_window + stock.config.index_topk
    )


@pytest.mark.parametrize("use_cache", [False, True])
def test_linear_attention_keeps_documents_apart(use_cache):
    stock, inputs = stock_model("glm5_next_text", **LINEAR), batch("packed")
    if use_cache:
        inputs["attention_mask"] = batch("left")["attention_mask"]
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0) % 11
    assert_same(results(changed(stock), inputs, use_cache=use_cache), each_alone(stock, inputs))


def test_linear_attention_refuses_what_it_cannot_keep_apart():
    model = changed(stock_model("glm5_next_text", **LINEAR))
    with mock.patch("torch.compiler.is_compiling", lambda: True):
        model(**batch("whole"), position_ids=torch.arange(19)[None], use_cache=False)
        with pytest.raises(RuntimeError, match="linear attention takes packed documents only outside"):
            model(**batch("packed"), use_cache=False)
    with pytest.raises(ValueError, match="linear attention needs the transformers model .* got a ModuleList"):
        use_sparse_kernels(model.model.language_model.layers)


def test_checkpointing_of_layers_that_share_keys():
    layers = {"num_hidden_layers": 4, "mlp_layer_types": ["dense"] * 4, "indexer_types": ["full"] * 4}
    stock = stock_model(
        "mistral_large4_text", **layers, no_rope_layers=[1] * 4, kv_source_layers=[0, 0, 2, 2]
    )
    model = changed(stock)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(results(model, batch("left")), results(stock, batch("left")))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ka.UnsupportedError, match="share their keys .* use_reentrant=False"):
        model(**batch("left"))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            model(**batch("left"))


def test_pools_beside_linear_attention():
    stock = stock_model("glm5_next_text", **LINEAR, index_kpool_always_select_tail=True)
    model = changed(stock, train_indexer="sparse")
    assert_same(results(model, batch("left")), results(stock, batch("left")))


@pytest.mark.parametrize(
    ("family", "stage"),
    [("dots3_note_text", "warmup"), ("glm5_next_text", "sparse"), ("deepseek_v4", "warmup")],
)
def test_no_tensor_is_quadratic_and_nothing_is_read_on_the_host(family, stage):
    length, rates = 2**16, {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    changes = (
        {"compress_rates": rates, "experts_implementation": "batched_mm"} if family == "deepseek_v4" else {}
    )
    model = changed(stock_model(family, **changes), train_indexer=stage).to("meta")
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), Watcher() as watcher:
        output = model(**batch("left", length, "meta"), use_cache=False)
        (output.logits.sum() + output.indexer_loss).backward()
    assert length < watcher.largest < length**2 // 4


@pytest.mark.parametrize("family", ["dots3_note_text", "deepseek_v4"])
def test_in_bf16(family):
    stock = stock_model(family, index_topk=63).eval()  # rounding would change a selection
    wanted = {"logits": stock(**batch("whole")).logits}
    stock.bfloat16()
    ours, theirs = (
        distances({"logits": x(**batch("whole")).logits}, wanted) for x in (changed(stock), stock)
    )
    assert ours["logits"] < 2 * theirs["logits"]


@pytest.mark.parametrize("family", ["qwen4_text", "minimax_m3_vl_text"])
def test_separate_keys_and_values_get_one_error(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later release of transformers")
    register()
    sizes = {"num_key_value_heads": 4, "head_dim": 64, "num_hidden_layers": 1}
    sizes |= {"mlp_layer_types": ["dense"], "dense_intermediate_size": 8}
    model = build(
        family, "keen", **sizes, layer_types=["indexed_attention" if COUNTED else "minimax_m3_sparse"]
    )
    for call in (lambda: use_sparse_kernels(model), lambda: model(**batch("whole"))):
        with pytest.raises(ka.UnsupportedError, match="Attention has separate keys and values"):
            call()


@pytest.mark.skipif(COUNTED, reason="this release has what DeepSeek-V4 needs")
def test_pools_need_a_later_release():
    with pytest.raises(ka.UnsupportedError, match="needs transformers 5.27 for a DeepseekV4Attention"):
        use_sparse_kernels(build("deepseek_v4", "eager", **OTHERS["deepseek_v4"]))
