"""`use_sparse_kernels` on the families beyond GLM and DeepSeek-V3.2, at lengths above their `index_topk`."""

import pytest
import torch

import keen_attn as ka
from watcher import Watcher

transformers = pytest.importorskip("transformers")

from dsa_models import COUNTED, OTHERS, changed, stock_model  # noqa: E402
from keen_attn.integrations.transformers import register, use_sparse_kernels  # noqa: E402
from transformers_problems import assert_same, batch, build, distances, each_alone, generated, results  # noqa: E402

families = pytest.mark.parametrize("family", OTHERS)
pooling = pytest.mark.parametrize("family", ["glm5_next_text", "deepseek_v4"])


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
    "family", ["dots3_note_text", "mistral_large4_text", "glm5_next_text", "deepseek_v4"]
)
@pytest.mark.parametrize(("layout", "use_cache"), [("packed", False), ("packed with holes", True)])
def test_packed_positions_keep_documents_apart(family, layout, use_cache):
    """A window counts padding too, so one that is short would see fewer tokens than the document alone."""
    stock = stock_model(
        family, **{"sliding_window": 32} if "holes" in layout and "sliding_window" in OTHERS[family] else {}
    )
    assert_same(results(changed(stock), batch(layout), use_cache=use_cache), each_alone(stock, batch(layout)))


@pooling
def test_offsets_keep_pools_apart(family):
    stock, ids = stock_model(family), batch("whole")["input_ids"][:1]
    offsets = torch.tensor([0, 7, 19])
    got = changed(stock)(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    apart = torch.cat([stock(part).logits for part in ids.split([7, 12], 1)], 1)
    assert_same({"logits": got}, {"logits": apart})


@pooling
def test_pools_after_earlier_keys(family):
    stock, ids = stock_model(family).eval(), batch("whole")["input_ids"]
    model = changed(stock)
    cache = model(ids[:, :1], use_cache=True).cache
    got = torch.cat([model(part, cache=cache).logits for part in ids[:, 1:].split([7, 11], 1)], 1)
    assert_same({"logits": got}, {"logits": stock(ids).logits[:, 1:]})
    with pytest.raises(ka.UnsupportedError, match="packed documents only with an empty dynamic cache"):
        model(ids[:, :6], cache=cache, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]))


def test_pools_beside_linear_attention():
    layers = {"layer_types": ["linear_attention", "indexed_attention", "indexed_attention"]}
    layers |= {"indexer_types": ["full", "full", "shared"], "linear_head_dim": 8, "linear_num_heads": 2}
    stock = stock_model("glm5_next_text", **layers, index_kpool_always_select_tail=True)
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
