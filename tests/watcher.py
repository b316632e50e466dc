"""Measuring the work of the torch backend."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Watcher(TorchDispatchMode):
    """Counts operators, and notes the largest tensor that one makes and the dtypes of matrix products."""

    calls = largest = 0
    product_dtypes = frozenset()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls += 1
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.largest = max(self.largest, result.numel())
        if operator in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            self.product_dtypes |= {result.dtype}
        return result
