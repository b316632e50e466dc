"""Any language model of transformers, shrunk by one rule and a few exceptions."""

import torch
import transformers
from transformers.models.auto import modeling_auto

from transformers_problems import VOCABULARY

KINDS = dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM)
KINDS |= dict.fromkeys(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM)

_MOST_PARAMETERS = 30_000_000
_NAMES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    128: "mamba_d_ssm",
    64: "hidden_size n_embd d_model dim emb_dim embedding_size embed_dim out_hidden_size",
    48: "intermediate_size intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner d_ff dff hidden_dim",
    16: "head_dim global_head_dim qk_head_dim v_head_dim kv_lora_rank q_lora_rank "
    "mamba_d_head mamba_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input "
    "mamba_chunk_size chunk_size mamba_d_state ssm_state_size mamba_n_heads mamba_num_heads",
    6: "sliding_window attention_chunk_size local_attention",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "attention_heads num_experts num_local_experts n_routed_experts num_hidden_layers n_layer n_layers "
    "num_layers encoder_layers decoder_layers depth "
    "linear_num_heads linear_num_key_heads linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token eos_token_id sep_token_id",
    1: "n_group topk_group first_k_dense_replace n_shared_experts bos_token_id cls_token_id",
    0: "pad_token_id num_kv_shared_layers",
    0.1: "initializer_range init_std",  # so that attention is far from uniform
}
_VALUES = {name: value for value, names in _NAMES.items() for name in names.split()}
_NEEDED = "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts".split()
_FOR_EACH_LAYER = "per_layer_config", "activation_sparsity_pattern"  # the config makes them anew
# What some model types need besides.
_OWN = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "hidden_size": 64},
    },
    "esm": {"vocab_size": VOCABULARY, "mask_token_id": 3, "pad_token_id": 0},
    "esmc": {"num_key_value_heads": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_topk": 4,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "luke": {"entity_vocab_size": 8},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_hidden_layers": 6},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(stock):
    changes = {
        name: value
        for name, value in _VALUES.items()
        if name in stock and (stock[name] is not None or name in _NEEDED)
    }
    if "kv_lora_rank" in stock:  # latent attention has no groups
        changes |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in changes else {})
    if kinds := list(dict.fromkeys(stock.get("layer_types") or ())):
        changes["layer_types"] = (kinds * 4)[-4:]
    for name, part in stock.items():  # a wrapper's language model, and its encoders of images or sound
        if name.endswith("_config") and isinstance(part, dict) and (own := _shrunk(part)):
            changes[name] = {key: x for key, x in part.items() if key not in _FOR_EACH_LAYER} | own
    return changes


def small_model(name, implementation):
    """In evaluation mode, with the same weights under every implementation."""
    stock = transformers.AutoConfig.for_model(name).to_dict()
    config = transformers.AutoConfig.for_model(name, **_shrunk(stock) | _OWN.get(name, {}))
    with torch.device("meta"):
        count = KINDS[name].from_config(config, attn_implementation="eager").num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = KINDS[name].from_config(config, attn_implementation=implementation).float().eval()
    for x in model.parameters():
        if x.is_floating_point() and not x.any():  # a projection of zeros would hide the attention
            torch.nn.init.normal_(x, std=0.1)
    return model
