"""Measuring the work of the torch backend."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Watcher(TorchDispatchMode):
    """Counts operators and the elements that they touch. Notes the largest result, and products' dtypes."""

    calls = elements = largest = 0
    product_dtypes = frozenset()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls += 1
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.largest = max(self.largest, result.numel())
            read = [] if operator is torch.ops.aten.index.Tensor else filter(torch.is_tensor, args)
            self.elements += sum(x.numel() for x in (result, *read))
        if operator in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            self.product_dtypes |= {result.dtype}
        return result


def both_passes_of(backend, mode, x, options):
    """Run a module of `eager` under `mode`, with `x` for every input."""
    outputs = dict(zip(("out", "dq", "dk", "dv"), torch.empty(4, *x.shape), strict=True))
    tensors = dict.fromkeys(("dout", "q", "k", "v"), x) | outputs
    with mode:
        backend.forward(tensors, options)
        backend.backward(tensors, options)
    return mode
