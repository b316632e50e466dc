"""Small DSA models of every family, and their indexers' loss computed from the stock model's own scores."""

import copy
import inspect
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import transformers

from keen_attn.integrations.transformers import use_sparse_kernels
from transformers_problems import FAMILIES, build, configure

_LATENT = FAMILIES["deepseek_v32"] | {"mlp_layer_types": ["dense"] * 2}
_THREE = _LATENT | {"num_hidden_layers": 3, "mlp_layer_types": ["dense"] * 3}
_SHARING = _THREE | {"indexer_types": ["full", "shared", "full"]}
_SLIDING = {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 24}
_SLIDING |= {"swa_kv_lora_rank": 16, "swa_head_dim": 20, "swa_qk_nope_head_dim": 12, "swa_v_head_dim": 10}
_V4_LAYERS = ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]

OTHERS = {
    "axk2": _LATENT,
    "hy_v4": _SHARING | {"hc_mult": 2},
    "hy_v4_vl_text": _SHARING
    | {
        "hc_mult": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    },
    "dots3_note_text": _THREE
    | _SLIDING
    | {"sliding_window": 5, "layer_types": ["indexed_attention", "sliding_attention", "indexed_attention"]},
    "mistral_large4_text": _SHARING | {"no_rope_layers": [1, 0, 1], "kv_source_layers": [0, 1, 0]},
    "glm5_next_text": _SHARING
    | {"layer_types": ["indexed_attention"] * 3, "qk_rope_head_dim": 0, "index_kpool": 3, "hc_mult": 2},
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": _V4_LAYERS,
        "mlp_layer_types": ["moe"] * 3,
        "compress_rates": dict(zip(_V4_LAYERS, (2, 5), strict=False)),
        "num_key_value_heads": 1,
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "q_lora_rank": 24,
        "o_groups": 2,
        "o_lora_rank": 8,
        "sliding_window": 4,
        "index_n_heads": 32,
        "index_head_dim": 16,
        "index_topk": 3,
        "intermediate_size": 4,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
        "experts_implementation": "eager",
    },
}
ALL = ["glm_moe_dsa", "deepseek_v32", *OTHERS]
COUNTED = hasattr(transformers.masking_utils, "create_compression_mask")


def stock_model(family, **changes):
    """With eager attention. Parameters that start as constants get values, so that each of them matters."""
    if not COUNTED and family not in ("glm_moe_dsa", "deepseek_v32", "axk2", "hy_v4"):
        pytest.skip("needs a later release of transformers")
    if family in ("hy_v4_vl_text", "mistral_large4_text", "glm5_next_text"):
        model = _with_images(family, OTHERS[family] | changes)
    else:
        model = build(family, "eager", **OTHERS.get(family, {}) | changes)
    with torch.no_grad():
        for x in model.parameters():
            if x.min() == x.max():
                x += 0.3 * torch.randn_like(x)
    return model


def _with_images(family, sizes):
    """These have a head only beside an encoder of images."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_hidden_layers": 1}
    vision |= {"num_heads": 1, "num_attention_heads": 1, "head_dim": 8, "out_hidden_size": 64}
    vision |= {"projection_intermediate_size": 8}
    text = configure(family, **sizes)
    config = transformers.AutoConfig.for_model(family[:-5], text_config=text.to_dict(), vision_config=vision)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")


def changed(stock, **options):
    return use_sparse_kernels(copy.deepcopy(stock), **options)


def plain_indexer_loss(stock, inputs):
    """The stock model's loss, and the mean KL divergence from each layer's attention to its indexer's scores.

    With an `index_topk` above the length, that is the warm-up's.
    """
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    indexers = [part for name, part in stock.named_modules() if name.endswith("indexer")]
    source, scores, losses = sys.modules[type(indexers[0]).__module__], [], []
    pool, is_v4 = getattr(indexers[0], "index_kpool", 1), hasattr(indexers[0], "scorer")

    def with_autograd(indexer):
        def forward(*args, **kwargs):
            detach = lambda x: x.detach() if torch.is_tensor(x) else x  # noqa: E731
            with _Ranked(scores):
                return inspect.unwrap(type(indexer).forward)(
                    indexer, *map(detach, args), **{name: detach(x) for name, x in kwargs.items()}
                )

        return forward

    def attend(layer, q, k, v, mask, scaling, stock_attend=source.eager_attention_forward, **options):
        out, weights = stock_attend(layer, q, k, v, mask, scaling, **options)
        if scores:
            losses.append(divergence(scores.pop(), (q @ k.mT * scaling).detach(), mask[:, 0] == 0, weights))
        return out, weights

    def divergence(index, logits, seen, weights):
        length, rows = real.shape[1], []
        for b, t in real.nonzero().tolist():
            if is_v4:  # its weights have the window and the sink in their denominators
                keys = seen[b, t, length:].nonzero()[:, 0]
                target, guess = weights[b, :, t, length + keys].detach().sum(0), index[b, t, keys]
            else:
                ranks = real[b].cumsum(0) - 1 if COUNTED else torch.arange(length)
                keys = (seen[b, t] & (ranks < (ranks[t] + 1) // pool * pool)).nonzero()[:, 0]
                target, guess = logits[b, :, t, keys].softmax(1).sum(0), index[b, t, ranks[keys] // pool]
            target = target / target.sum()
            rows.append((torch.xlogy(target, target) - target * guess.log_softmax(0)).sum())
        return torch.stack(rows).mean()

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(source, "eager_attention_forward", attend))
        for indexer in indexers:
            stack.enter_context(mock.patch.object(indexer, "forward", with_autograd(indexer)))
        loss = stock(**inputs, use_cache=False).loss
    assert len(losses) == len(indexers)
    return loss, torch.stack(losses).mean()


class _Ranked(torch.overrides.TorchFunctionMode):
    """Keeps the scores whose top k an indexer takes."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "topk":
            self.found.append(args[0])
        return function(*args, **kwargs or {})


def labelled(inputs):
    """No label follows padding, where a model's logits mean nothing."""
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    return inputs | {"labels": inputs["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)}


def gradients_of(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
