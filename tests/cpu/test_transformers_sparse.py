"""`use_sparse_kernels` against the stock DSA models, at three times their `index_topk`."""

import copy

import pytest
import torch

import keen_attn as ka
from watcher import Watcher

pytest.importorskip("transformers")

from dsa_models import COUNTED  # noqa: E402
from keen_attn.integrations.transformers import use_sparse_kernels  # noqa: E402
from transformers_problems import (  # noqa: E402
    assert_same,
    batch,
    build,
    checkpointed_graph,
    distances,
    each_alone,
    generated,
    results,
)

families = pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v32"])


def pair(family, **changes):
    stock = build(family, **changes)
    return use_sparse_kernels(copy.deepcopy(stock)), stock


@families
@pytest.mark.parametrize("layout", ["whole", "left", "right", "holes"])
def test_training(family, layout):
    model, stock = pair(family)
    assert_same(results(model, batch(layout)), results(stock, batch(layout)))
    assert model.state_dict().keys() == stock.state_dict().keys()


@families
def test_the_selection_matters_at_this_length(family):
    sparse, dense = (results(pair(family, index_topk=topk)[0], batch("whole")) for topk in (6, 64))
    assert distances(sparse, dense)["logits"] > 0.1
    assert_same(dense, results(build(family, index_topk=64), batch("whole")))


@families
@pytest.mark.parametrize("layout", ["whole", "holes"])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
def test_generate(family, layout, options):
    model, stock = (each.eval() for each in pair(family))
    assert_same(generated(model, batch(layout), **options), generated(stock, batch(layout), **options))


@families
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("layout", ["packed", "packed with holes"])
def test_packed_positions_keep_documents_apart(family, layout, use_cache):
    model, stock = pair(family)
    assert_same(results(model, batch(layout), use_cache=use_cache), each_alone(stock, batch(layout)))


@families
def test_offsets_keep_documents_apart(family):
    (model, stock), ids = pair(family), batch("whole")["input_ids"][:1]
    offsets = torch.tensor([0, 8, 19], dtype=torch.int32)
    got = model(ids, use_cache=False, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    apart = torch.cat([stock(part).logits for part in ids.split([8, 11], 1)], 1)
    assert_same({"logits": got}, {"logits": apart})


@pytest.mark.parametrize(
    ("offsets", "words"),
    [([0, 12, 8, 19], "not fall"), ([0, 8, 25], "end within the 19 tokens"), ([-1, 19], "not be negative")],
)
def test_bad_offsets(offsets, words):
    with pytest.raises(ValueError, match=f"cu_seq_lens_q must {words}"):
        pair("deepseek_v32")[0](batch("whole")["input_ids"][:1], cu_seq_lens_q=torch.tensor(offsets))


def test_offsets_need_one_row_and_no_earlier_keys():
    model, ids, offsets = pair("deepseek_v32")[0], batch("whole")["input_ids"], torch.tensor([0, 8, 19])
    with pytest.raises(ka.UnsupportedError, match="cu_seq_lens_q needs a batch of 1"):
        model(ids, cu_seq_lens_q=offsets)
    cache = {"cache" if COUNTED else "past_key_values": model(ids[:1], use_cache=True)[1]}
    with pytest.raises(ka.UnsupportedError, match="19 queries and 38 keys"):
        model(ids[:1], cu_seq_lens_q=offsets, **cache)


@pytest.mark.skipif(not COUNTED, reason="this release has no running counts")
def test_offsets_that_running_counts_cannot_hold():
    (model, stock), ids = pair("deepseek_v32"), batch("whole")["input_ids"][:1]
    offsets, columns = torch.tensor([0, 8, 19]), torch.arange(19)[None]
    for options, words in [
        ({"cu_seq_lens_q": torch.tensor([0, 8, 15])}, "run from 0 to the number of tokens"),
        ({"cu_seq_lens_q": torch.tensor([2, 8, 19])}, "run from 0 to the number of tokens"),
        ({"cu_seq_lens_k": torch.tensor([0, 9, 19])}, "cu_seq_lens_k must equal cu_seq_lens_q"),
        ({"attention_mask": columns != 3}, "padding only at the end of a document"),
    ]:
        with pytest.raises(ka.UnsupportedError, match=words):
            model(ids, **{"cu_seq_lens_q": offsets} | options)
    got = model(ids, cu_seq_lens_q=offsets, attention_mask=columns != 7).logits
    assert_same({"logits": got[:, 8:]}, {"logits": stock(ids[:, 8:]).logits})


def test_one_graph_with_checkpointing(fresh_compiler):
    model, stock = pair("glm_moe_dsa", num_hidden_layers=2, indexer_types=["full", "shared"])
    compiled = checkpointed_graph(model, backend="eager")
    assert_same(results(compiled, batch("left")), results(stock, batch("left")))


@families
@pytest.mark.parametrize("layout", ["whole", "left"])
def test_memory_is_linear_and_nothing_is_read_on_the_host(family, layout):
    length = 2**16
    with torch.device("meta"):
        model = use_sparse_kernels(build(family))
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), Watcher() as watcher:
        model(**batch(layout, length, "meta"), use_cache=False).logits.sum().backward()
    assert length < watcher.largest < length**2 // 16


def test_autocast():
    model, stock = pair("deepseek_v32", index_topk=64)  # rounding would change a selection
    with torch.autocast("cpu", torch.bfloat16):
        got = model(**batch("whole")).logits
    assert got.dtype == torch.bfloat16
    assert_same({"logits": got}, {"logits": stock(**batch("whole")).logits}, 0.05)


def test_an_adapter_on_kv_b_proj_is_absorbed_too():
    peft = pytest.importorskip("peft")

    def adapted(**options):
        config = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, **options)
        return peft.get_peft_model(build("deepseek_v32"), config)

    assert_same(results(use_sparse_kernels(adapted()), batch("left")), results(adapted(), batch("left")))
    with pytest.raises(ka.UnsupportedError, match="kv_b_proj must be linear .* dropout of 0.1"):
        use_sparse_kernels(adapted(lora_dropout=0.1))(**batch("left"))


@pytest.mark.parametrize("rank", [3, 16])
@torch.no_grad()
def test_each_sequence_has_its_own_adapter(rank):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["kv_b_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(build("deepseek_v32", kv_lora_rank=rank), config)
    stock.add_adapter("other", config)
    model, names = use_sparse_kernels(copy.deepcopy(stock.eval())), ["other", "__base__", "default"]
    assert_same(*(generated(each, batch("left"), adapter_names=names) for each in (model, stock)))


def test_an_adapter_for_some_tokens_is_refused():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["kv_b_proj"], alora_invocation_tokens=[5])
    model = use_sparse_kernels(peft.get_peft_model(build("deepseek_v32"), config))
    with pytest.raises(ka.UnsupportedError, match="kv_b_proj must .* got an activated LoRA"):
        model(input_ids=torch.arange(12)[None])


def test_a_copy_uses_its_own_weights():
    model, stock = pair("glm_moe_dsa")
    twin = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert_same(results(twin, batch("whole")), results(stock, batch("whole")))


@pytest.mark.parametrize(("name", "word"), [("indexer_backend", "indexer"), ("attention_backend", "sparse")])
def test_each_backend_reaches_its_operator(name, word):
    model = use_sparse_kernels(build("glm_moe_dsa"), **{name: "cute"})
    with pytest.raises(ka.UnsupportedError, match=f"need a CUDA device.*{word}"):
        model(**batch("whole"))
    with pytest.raises(ValueError, match=f"{name} must be .* got 'fast'"):
        use_sparse_kernels(model, **{name: "fast"})


def test_refusals():
    with pytest.raises(TypeError, match="model must be a torch.nn.Module, got str"):
        use_sparse_kernels("glm")
    with pytest.raises(ValueError, match="must hold a GlmMoeDsaAttention .* got a LlamaForCausalLM"):
        use_sparse_kernels(build("llama"))
    with pytest.raises(ka.UnsupportedError, match="attention_dropout=0.1"):
        pair("glm_moe_dsa", attention_dropout=0.1)[0](**batch("whole"))
    with pytest.raises(ka.UnsupportedError, match="output_attentions"):
        pair("glm_moe_dsa")[0](**batch("whole"), output_attentions=True)
