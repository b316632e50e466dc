"""The torch backend: each operator in plain PyTorch, in blocks, on any device."""
