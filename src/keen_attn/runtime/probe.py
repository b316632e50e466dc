"""Whether a GPU's driver takes the toolchain's machine code, found out with a kernel that does nothing.

The DSL hands an image to the driver only at its first launch, and raises a `RuntimeError` if that fails.
A call has chosen its backend by then.
"""

import ctypes
import functools

import torch

from keen_attn.runtime import compile as compiler
from keen_attn.runtime import targets
from keen_attn.runtime.devices import describe, driver_version
from keen_attn.runtime.empty_kernel import EmptyKernel

# CUDA's `cudaStreamPerThread`. A launch there stays out of any graph that PyTorch's streams are capturing.
_THREADS_OWN_STREAM = ctypes.c_void_p(2)


@functools.cache
def unusable_gpu(index: int) -> str | None:
    """Why no kernel can be built for CUDA device `index` or loaded on it, or None if they can."""
    if problem := compiler.unusable_toolchain():
        return problem
    target = describe(index).target
    if targets.unsupported(target):  # each operator gives that reason itself
        return None
    try:
        kernel = compiler.load(EmptyKernel(), target)
    except Exception as error:  # the compiler's own have no narrower base
        return f"CuTe DSL cannot build a kernel for {target}: {error}"
    try:
        with torch.cuda.device(index):
            kernel(_THREADS_OWN_STREAM)
    except RuntimeError as error:
        if "cudaErrorMemoryAllocation" in str(error):  # this may pass, so it must not be remembered
            raise torch.OutOfMemoryError(f"cuda:{index} has no room to load a kernel: {error}") from error
        return f"the driver ({driver_version()}) cannot load CuTe DSL's kernels for {target}: {error}"
    return None
