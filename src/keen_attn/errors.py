"""The library's own exception and warning."""


class UnsupportedError(NotImplementedError):
    """The call is valid, but the chosen backend cannot run it. The message gives every reason."""


class FallbackWarning(UserWarning):
    """`backend="auto"` ran a call on CUDA tensors in plain PyTorch, because no kernel serves it."""
