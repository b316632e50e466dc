"""The keywords that transformers hands to an attention layer: none that changes the scores is ignored."""

from collections.abc import Iterable, Mapping

from keen_attn.errors import UnsupportedError

# Models pass their own keywords down to every layer. These say nothing to attention, or only what the mask
# and the offsets say already.
_BYSTANDERS = frozenset(
    """
    cache_position indexer_losses input_ids interpolate_pos_encoding labels logits_to_keep max_length_k
    max_length_q mm_token_type_ids num_items_in_batch output_hidden_states output_router_logits position_ids
    return_dict seq_idx shift_labels token_type_ids use_cache
    """.split()
)

_EAGER = 'load the model with attn_implementation="eager"'
_REASONS = {
    "sinks": f"softmax attention has a sink for each head, not for each token; {_EAGER}",
    "output_attentions": f"the weights are never formed; {_EAGER}",
    "indices": "a DSA model needs use_sparse_kernels",
}
_UNKNOWN = "it is unknown, and might change the scores; if not, name it in register's ignore_keywords"
_MEANINGFUL = *_REASONS, "dropout", "position_bias", "s_aux", "softcap"

_ignored: set[str] = set()


def ignore(names: Iterable[str]) -> None:
    """From now on let these pass too, in place of any that were named before."""
    chosen = None if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if chosen is None or not all(isinstance(name, str) for name in chosen):
        raise TypeError(f"ignore_keywords must be a list of names, got {names!r}")
    if meaningful := [name for name in chosen if name in _MEANINGFUL]:
        raise ValueError(f"ignore_keywords must not name {meaningful[0]}, which changes attention's results")
    _ignored.clear()
    _ignored.update(chosen)


def refuse_others(options: Mapping[str, object]) -> None:
    """Raise if a keyword that the caller has not taken asks for anything."""
    reasons = [
        f"{name} ({_REASONS.get(name, _UNKNOWN)})"
        for name, value in options.items()
        if value is not None and value is not False and name not in _BYSTANDERS and name not in _ignored
    ]
    if reasons:
        raise UnsupportedError("keen_attn cannot honour the attention option " + ", or ".join(reasons))
