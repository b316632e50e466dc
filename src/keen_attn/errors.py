"""The library's own exception and warnings."""


class UnsupportedError(NotImplementedError):
    """The call is valid, but the chosen backend cannot run it. The message gives every reason."""


class FallbackWarning(UserWarning):
    """`backend="auto"` ran a call on CUDA tensors in plain PyTorch, because no kernel serves it."""


class MetadataWarning(RuntimeWarning):
    """An earlier call on a GPU had bad offsets, counts or pages, and gave NaN for the affected sequences."""
