"""Continuous batching under "keen", and the caches of DSA models while they generate."""

import copy
import dataclasses
import inspect

import pytest
import torch

from watcher import Watcher

transformers = pytest.importorskip("transformers")

from transformers.generation.continuous_batching.model_runner import ModelRunner  # noqa: E402

from keen_attn.integrations.transformers import batching, register, use_sparse_kernels  # noqa: E402
from transformers_problems import VOCABULARY, assert_same, batch, build, generated, keen_twin  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # 5.17 has no other name
NEW_TOKENS = 7
MODELS_CALL_THE_CACHE = "kwargs" in inspect.signature(batching.PagedAttentionCache.update).parameters


@pytest.fixture
def table_steps(monkeypatch):
    """The number of rows in each call of `ka.attention_paged`."""
    register()
    rows, attend = [], batching.attention_paged
    monkeypatch.setattr(
        batching, "attention_paged", lambda q, *a, **k: rows.append(len(q)) or attend(q, *a, **k)
    )
    return rows


def prompts():
    """The longest takes two steps, and the last shares its first pages."""
    ids = torch.randint(2, VOCABULARY, (3, 30), generator=torch.Generator().manual_seed(0)).tolist()
    return [ids[0], ids[1][:1], ids[2][:9], ids[0][:17] + ids[1][:3], ids[1][5:8]]


def requests(model, page_size=4, **settings):
    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    settings["page_size" if "page_size" in fields else "block_size"] = page_size
    return model.generate_batch(
        prompts(),
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=24, **settings),
    )


def batched(model, **settings):
    return [output.generated_tokens for output in requests(model, **settings).values()]


def one_by_one(model):
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    return [model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts()]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "gemma2", "gpt_oss"])
def test_generate_batch_gives_the_stock_tokens(family, table_steps):
    stock = build(family, "eager").eval()
    model = keen_twin(stock)
    assert batched(model) == one_by_one(stock)
    assert bool(table_steps) == (family == "llama")  # the others have sliding windows
    assert model.config._attn_implementation == "keen"


@pytest.mark.parametrize("settings", [{"page_size": 6}, {"max_blocks_per_request": 0}], ids=str)
def test_generate_batch_without_block_tables(settings, table_steps):
    stock = build("llama").eval()
    assert batched(keen_twin(stock), **settings) == one_by_one(stock) and not table_steps


@pytest.mark.skipif(not MODELS_CALL_THE_CACHE, reason="needs transformers 5.27")
@pytest.mark.parametrize(("family", "changes"), [("diffllama", {}), ("jetmoe", {"kv_channels": 16})])
def test_generate_batch_of_models_that_change_what_they_cached(family, changes, table_steps):
    stock = build(family, "eager", num_key_value_heads=2, **changes).eval()
    assert batched(keen_twin(stock)) == one_by_one(stock)


def test_such_a_model_is_refused_where_it_would_be_wrong(table_steps, monkeypatch):
    if MODELS_CALL_THE_CACHE:
        monkeypatch.setattr(batching, "_CHANGES_CACHED", ())
    model = keen_twin(build("diffllama", num_key_value_heads=2).eval())
    cause = "max_blocks_per_request=0" if MODELS_CALL_THE_CACHE else "needs transformers 5.27"
    assert all(cause in output.error for output in requests(model).values())


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_generate_batch_with_the_padding_that_graphs_need(family, table_steps, monkeypatch):
    def pad(self, *arguments, **keywords):
        start(self, *arguments, **keywords)
        self.pad_inputs = True

    start, stock = ModelRunner.__init__, build(family).eval()
    monkeypatch.setattr(ModelRunner, "__init__", pad)
    sizes = {"q_padding_interval_size": 8, "kv_padding_interval_size": 32, "max_requests_per_batch": 8}
    assert batched(keen_twin(stock), **sizes) == one_by_one(stock)
    assert (8 in table_steps) == (family == "llama")


def test_other_implementations_batch_as_before(table_steps):
    stock = build("llama").eval()
    assert batched(stock) == one_by_one(stock) and not table_steps


def dsa_pair(**changes):
    stock = build("glm_moe_dsa", **changes).eval()
    return use_sparse_kernels(copy.deepcopy(stock)), stock


def step(model, ids, cache):
    return model(ids, past_key_values=cache, use_cache=True).logits


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@torch.no_grad()
def test_a_dsa_step_copies_no_cache(static):
    """The smallest tensor of keys is the rotated ones'. A step makes nothing as large, beside its indexer."""

    class Fresh(Watcher):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator._schema.is_mutable:
                return operator(*args, **kwargs or {})
            return super().__torch_dispatch__(operator, types, args, kwargs)

    length, config = (
        600,
        {"config": (model := dsa_pair(num_hidden_layers=1, indexer_types=["full"])[0]).config},
    )
    cache = (
        transformers.StaticCache(**config, max_cache_len=610)
        if static
        else transformers.DynamicCache(**config)
    )
    *earlier, last = batch("whole", length)["input_ids"].split([length - 2, 1, 1], 1)
    for ids in earlier:
        step(model, ids, cache)
    with Fresh() as watcher:
        step(model, last, cache)
    assert watcher.largest < 3 * length * model.config.qk_rope_head_dim


def test_a_dsa_cache_outgrows_its_buffers():
    model, stock = dsa_pair(num_hidden_layers=1, indexer_types=["full"])
    assert_same(*(generated(each, batch("left"), max_new_tokens=72) for each in (model, stock)))


def test_dsa_caches_that_are_copied_cropped_and_reused():
    model, stock = dsa_pair()
    ids, cache = batch("whole")["input_ids"], transformers.DynamicCache(config=model.config)
    other = torch.cat([ids[:, :12], ids[:, 12:].flip(1)], 1)

    def check(ids, cache, first, last):
        assert_same({"": step(model, ids[:, first:last], cache)}, {"": stock(ids).logits[:, first:last]})
        assert cache.get_seq_length() == last

    with torch.inference_mode():
        check(ids, cache, 0, 10)
        check(ids, cache, 10, 11)
    with torch.no_grad():
        check(ids, cache, 11, 12)
        twin = copy.deepcopy(cache)
        check(ids, cache, 12, 14)
        check(other, twin, 12, 15)
        check(ids, cache, 14, 15)
        cache.crop(-3)
        check(other, cache, 12, 16)
    check(other, cache, 16, 17)  # with autograd
