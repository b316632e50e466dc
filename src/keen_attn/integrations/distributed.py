"""Attention over tokens that are spread across processes."""

from keen_attn.ops.sequence_parallel import gather_keys, sequence_parallel

__all__ = ["gather_keys", "sequence_parallel"]
