"""The library's own exception and warnings."""

import os
import sys
import traceback
import warnings

_warned: set[str] = set()


class UnsupportedError(NotImplementedError):
    """The call is valid, but the chosen backend cannot run it. The message gives every reason."""


class FallbackWarning(UserWarning):
    """`backend="auto"` ran a call on CUDA tensors in plain PyTorch, because no kernel serves it."""


class MetadataWarning(RuntimeWarning):
    """An earlier call on a GPU had bad offsets, counts or pages, and gave NaN for the affected sequences."""


def warn_once(fallback: str, reasons: list[str]) -> None:
    """Warn of each reason for a fallback, the first time that it comes up, at the caller of the library."""
    for reason in reasons:
        if reason not in _warned:
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
            depth = max(i for i, file in enumerate(files) if file.startswith(os.path.dirname(__file__)))
            warnings.warn(f"keen_attn runs {fallback}: {reason}", FallbackWarning, stacklevel=depth + 2)
            _warned.add(reason)
