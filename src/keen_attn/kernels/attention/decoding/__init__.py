"""Softmax attention for a few queries over many keys, on every GPU."""
