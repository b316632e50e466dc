"""Running a call on a stream that the caller names, and telling when a graph is being captured."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")


def run_on(function: Callable[..., _T], arguments: dict[str, Any]) -> _T:
    """Call `function` again with `arguments["stream"]` current, and record every operand on that stream.

    Recording stops the allocator from reusing an operand's memory before the stream is done with it.
    """
    stream, q = arguments["stream"], arguments["q"]
    if torch.compiler.is_compiling():
        raise ValueError("stream is for eager calls, so it must be None under torch.compile")
    if not isinstance(stream, torch.Stream):
        raise TypeError(f"stream must be a torch.cuda.Stream or None, got {type(stream).__name__}")
    if isinstance(q, Tensor) and not q.is_cuda:
        raise ValueError(f"stream needs inputs on a CUDA device, got q on {q.device}")
    if isinstance(q, Tensor) and stream.device != q.device:
        raise ValueError(f"stream must belong to the inputs' device {q.device}, got one of {stream.device}")
    # Entering the device first keeps the stream switch from touching the current GPU, if that is another.
    with torch.cuda.device(stream.device), torch.cuda.stream(arguments["stream"]):
        result = function(**{**arguments, "stream": None})
    for argument in arguments.values():
        for operand in argument if isinstance(argument, tuple) else (argument,):  # masks are tuples
            if isinstance(operand, Tensor):
                operand.record_stream(stream)
    return result


def is_capturing(device: torch.device) -> bool:
    """Whether the current stream of `device` is capturing a CUDA graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
