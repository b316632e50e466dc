"""Which softmax attention calls a GPU kernel serves."""

import torch


def unsupported(target: str, dtype: torch.dtype, head_dim: int, value_dim: int) -> list[str]:
    """Every reason why no kernel serves such a call."""
    return ["softmax attention has no GPU kernel yet"]
