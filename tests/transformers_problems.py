"""Small transformers models with random weights, their inputs, and the comparison with a stock model."""

import copy

import torch
import transformers

VOCABULARY = 97
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
_COMMON |= {"num_attention_heads": 4, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": None}
_COMMON |= {"initializer_range": 0.15}  # so that attention is far from uniform
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_DSA = {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8}
_DSA |= {"qk_nope_head_dim": 12, "v_head_dim": 10, "index_head_dim": 16, "index_topk": 6}
_DSA |= {"index_n_heads": 32}  # with few, many scores are exactly 0, and stock code breaks ties as it likes

FAMILIES = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 5},
    "qwen2": _GROUPED | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "llama4_text": _GROUPED
    | {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 48},
    "gemma2": _GROUPED | {"sliding_window": 5, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0},
    # Every token takes every expert, so that rounding cannot change its route.
    "gpt_oss": _GROUPED
    | {
        "sliding_window": 5,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    },
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "bert": {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0},
    "modernbert": {"local_attention": 6, "pad_token_id": 0, "cls_token_id": 1, "sep_token_id": 2},
    "glm_moe_dsa": _DSA | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "deepseek_v32": _DSA,
}


def configure(family, **changes):
    return transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, {}) | changes)


def build(family, implementation="sdpa", **changes):
    config = configure(family, **changes)
    kind = transformers.AutoModelForMaskedLM if "bert" in family else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    return kind.from_config(config, attn_implementation=implementation)


def keen_twin(stock):
    twin = copy.deepcopy(stock)
    twin.set_attn_implementation("keen")
    if twin.config.is_encoder_decoder:  # some releases pass over T5's two stacks
        for stack in (twin.encoder, twin.decoder):
            stack.set_attn_implementation("keen")
    return twin


def checkpointed_graph(model, **options):
    """The model's forward as one graph, set up as the docs say."""
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    compiled = torch.compile(model.forward, fullgraph=True, **options)
    model.forward = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)(compiled)
    return model


def batch(layout, length=19, device="cpu"):
    """Three sequences, as keywords of a model's forward."""
    ids = torch.randint(2, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(1))
    columns, gaps = torch.arange(length), torch.tensor([[0], [3], [length // 2]])
    masks = {"left": columns >= gaps, "right": columns < length - gaps}
    masks["holes"] = masks["left"] & (columns % 5 != 2)
    inputs = {"input_ids": ids}
    if layout == "packed":
        inputs["position_ids"] = torch.where(columns < gaps, columns, columns - gaps)
    elif layout == "packed with holes":
        counts, real = masks["holes"].cumsum(1) - 1, masks["holes"]
        inputs["position_ids"] = torch.where(counts < 5, counts, counts - 5) * real
        inputs["attention_mask"] = real.long()
    elif layout != "whole":
        inputs["attention_mask"] = masks[layout].long()
    return {name: x.to(device) for name, x in inputs.items()}


def results(model, inputs, **options):
    """The logits of the real tokens, and each parameter's gradient of a loss on them."""
    logits = model(**inputs, **{"use_cache": False} | options).logits
    if getattr(inputs.get("attention_mask"), "ndim", None) == 2:
        logits = logits[inputs["attention_mask"].bool()]
    return {"logits": logits} | gradients(model, logits)


def gradients(model, out):
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2))
    model.zero_grad()
    (out * weights.to(out)).sum().backward()
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def generated(model, inputs, **options):
    """The logits of each step of a greedy search."""
    options = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True} | options
    out = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    return {"logits": torch.stack(out.logits)}


def distances(got, wanted):
    """Relative L2 distances. A gradient that is zero but for rounding is measured against the others."""
    assert got.keys() == wanted.keys()
    norms = {name: x.detach().float().norm() for name, x in wanted.items()}
    floor = 1e-2 * torch.stack(list(norms.values())).median()
    gaps = {name: (got[name].float() - x.float()).detach().norm() for name, x in wanted.items()}
    return {name: float(gap / max(norms[name], floor)) for name, gap in gaps.items()}


def assert_same(got, wanted, limit=1e-4):
    assert not {name: gap for name, gap in distances(got, wanted).items() if not gap <= limit}


def assert_as_near_as_stock(exact, convert, run, device="cuda"):
    """`convert` turns a bf16 copy of the fp32 model into ours. `run` takes a model to its results."""
    stock = copy.deepcopy(exact).to(device, torch.bfloat16)
    truth = run(copy.deepcopy(stock).float())
    ours, theirs = distances(run(convert(copy.deepcopy(stock))), truth), distances(run(stock), truth)
    assert not {name: (gap, theirs[name]) for name, gap in ours.items() if not gap < 2 * theirs[name] + 5e-3}


def each_alone(model, inputs):
    """The `results` of a batch that `position_ids` pack, from one call for each document."""
    ids, logits = inputs["input_ids"], []
    real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    for row, positions, kept in zip(ids, inputs["position_ids"].expand_as(ids), real, strict=True):
        starts = (positions[kept] == 0).nonzero()[1:, 0].tolist()
        logits += [model(part[None], use_cache=False).logits[0] for part in row[kept].tensor_split(starts)]
    logits = torch.cat(logits) if "attention_mask" in inputs else torch.cat(logits).unflatten(0, ids.shape)
    return {"logits": logits} | gradients(model, logits)
