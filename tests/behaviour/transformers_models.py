"""Models whose scores have a soft cap, sinks, a bias or dropout, beside their stock eager attention."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

import keen_attn as ka
from transformers_problems import (
    VOCABULARY,
    assert_as_near_as_stock,
    assert_same,
    batch,
    build,
    gradients,
    keen_twin,
    results,
)

_LENGTH = 140
_HEADS = {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.1}
_GROUPED = _HEADS | {"num_key_value_heads": 1, "head_dim": 64, "sliding_window": 70}


def _made(kind, config):
    torch.manual_seed(0)
    return kind.from_config(config, attn_implementation="eager")


def t5(dropout):
    sizes = {"vocab_size": VOCABULARY, "d_model": 64, "d_kv": 64, "num_heads": 2, "d_ff": 32, "num_layers": 2}
    config = transformers.T5Config(
        **sizes, dropout_rate=dropout, decoder_start_token_id=0, feed_forward_proj="gated-gelu"
    )
    return _made(transformers.AutoModelForSeq2SeqLM, config)


def _swin(dropout):
    """Its second block shifts the windows, and adds their mask to the learned bias."""
    sizes = {"image_size": 28, "patch_size": 2, "embed_dim": 64, "depths": [2], "num_heads": [2]}
    config = transformers.SwinConfig(
        **sizes, attention_probs_dropout_prob=dropout, drop_path_rate=0.0, initializer_range=0.1
    )
    model = _made(transformers.AutoModel, config)
    for name, x in model.named_parameters():
        if "relative_position_bias" in name:
            torch.nn.init.normal_(x)
    return model


def _pixtral(dropout):
    sizes = {"image_size": 32, "patch_size": 2, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.PixtralVisionConfig(**_HEADS, **sizes, attention_dropout=dropout)
    return _made(transformers.AutoModel, config)


def _gpt_oss(dropout):
    sizes = _GROUPED | {"num_attention_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 8}
    model = build("gpt_oss", "eager", **sizes, attention_dropout=dropout)
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.self_attn.sinks, 3.0)  # so that they take a real share
    return model


def _text(layout):
    return lambda model: results(model, batch(layout, _LENGTH, model.device))


def _gpt_oss_text(layout):
    def run(model):
        inputs = batch(layout, _LENGTH, model.device)
        if layout == "packed":  # in some releases the stock model would let documents see each other
            embeds = torch.empty(3, _LENGTH, 0, dtype=model.dtype, device=model.device)
            arguments = model.config, embeds, None, None, inputs["position_ids"]
            inputs["attention_mask"] = {
                "full_attention": create_causal_mask(*arguments),
                "sliding_attention": create_sliding_window_causal_mask(*arguments),
            }
        found = results(model, inputs)
        for kind in ("sinks", "router.bias"):  # one layer's few numbers may be near the truth by luck
            found[kind] = torch.cat([found.pop(name) for name in list(found) if name.endswith(kind)])
        return found

    return run


def _translation(model):
    """The decoder is shorter than the encoder, so cross-attention is not square."""
    inputs = batch("right", _LENGTH, model.device)
    logits = model(**inputs, decoder_input_ids=inputs["input_ids"][:, :50], use_cache=False).logits
    return {"logits": logits} | gradients(model, logits)


def _images(**keywords):
    def run(model):
        pixels = torch.randn(2, 3, 28, 28, generator=torch.Generator().manual_seed(1)).bfloat16()
        out = model(pixels.to(model.device, model.dtype), **keywords).last_hidden_state
        return {"out": out} | gradients(model, out)

    return run


def _gemma2(dropout):
    return build("gemma2", "eager", **_GROUPED, attention_dropout=dropout)


# Each has a function from a rate of dropout to the model, one from that to its results, and its attentions.
_MODELS = {
    "gpt-oss": (_gpt_oss, _gpt_oss_text("left"), 2),
    "gpt-oss packed": (_gpt_oss, _gpt_oss_text("packed"), 2),
    "Gemma 2": (_gemma2, _text("right"), 2),
    "Gemma 2 packed": (_gemma2, _text("packed"), 2),
    "T5": (t5, _translation, 6),
    "Swin": (_swin, _images(), 2),
    "Pixtral": (_pixtral, _images(image_sizes=[(28, 20), (12, 28)]), 2),
    "GPT-2": (lambda p: build("gpt2", "eager", **_HEADS, attn_pdrop=p), _text("whole"), 2),
    "BERT": (lambda p: build("bert", "eager", **_HEADS, attention_probs_dropout_prob=p), _text("right"), 2),
}


def _our_dropout(x, p=0.5, training=True, inplace=False):
    """Drop the attention weights that `ka.attention` would with the generator as it is, and nothing else."""
    if x.ndim != 4 or p == 0 or not training:
        return x
    keys = x.shape[3]
    q, k = (x.new_zeros(*x.shape[:2], rows, 1, dtype=torch.float32) for rows in x.shape[2:])
    v = torch.eye(keys, device=x.device).expand(*x.shape[:2], -1, -1)
    return x * (ka.attention(q, k, v, dropout_p=p, backend="torch") > 0) / (1 - p)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("name", _MODELS)
def test_models_with_modified_scores_train_as_stock(site, name, dropout, passes, monkeypatch):
    make, run, attentions = _MODELS[name]
    stock = make(dropout).train()

    def seeded(model):
        torch.manual_seed(0)
        return run(model)

    monkeypatch.setattr(F, "dropout", _our_dropout)
    if site.backend == "torch":  # which also takes fp32
        assert_same(seeded(keen_twin(stock)), seeded(stock))
        passes.clear()
    assert_as_near_as_stock(stock, keen_twin, seeded, site.device)
    assert passes.count("backward") == attentions
