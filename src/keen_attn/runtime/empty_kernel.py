"""The kernel that `probe.py` loads. It imports no PyTorch, so a process that compiles starts quickly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class EmptyKernel:
    """It does nothing, on the stream that it is given."""

    version: int = 1  # this file is not in the cache's key, so raise it with any change to `build`

    def build(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        import cutlass.cute as cute
        from cuda.bindings.driver import CUstream

        @cute.kernel
        def nothing() -> None:
            pass

        @cute.jit
        def launch(stream: CUstream) -> None:
            nothing().launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)

        return launch, (cute.runtime.make_fake_stream(),)

    def __str__(self) -> str:
        return "the driver's probe"
