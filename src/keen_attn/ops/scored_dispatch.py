"""What the operators for calls with a `Scoring` share. Plain calls have operators without these tensors."""

from typing import Any

import torch
from torch import Tensor

from keen_attn.options import Tables

TABLE_GRADIENTS = {f"d{name}": None for name in Tables._fields}


def learning(**inputs: Any) -> int:
    """Bit N is set if table N needs a gradient."""
    return sum(1 << n for n, name in enumerate(Tables._fields) if _learns(inputs[name]))


def to_learn(tables: Tables) -> int:
    """The same for a forward that is about to run."""
    return sum(1 << n for n, x in enumerate(tables) if _learns(x)) if torch.is_grad_enabled() else 0


def _learns(table: Tensor | None) -> bool:
    return table is not None and table.requires_grad


def table_gradients(tables: Tables, learning: int) -> list[Tensor | None]:
    return [
        x.new_empty(x.shape) if x is not None and learning >> n & 1 else None for n, x in enumerate(tables)
    ]


def must_repeat(deterministic: bool, learns: bool) -> bool:
    """Whether the tables' gradients must have the same bits on each run, which no kernel gives."""
    return learns and (deterministic or torch.are_deterministic_algorithms_enabled())
