"""The public operators: validate a call, choose its backend, and register it with PyTorch."""
