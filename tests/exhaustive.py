"""For tests that take minutes, of which CI runs a sample. `KEEN_ATTN_EXHAUSTIVE=1` runs them all."""

import os

import pytest

ALL = bool(os.environ.get("KEEN_ATTN_EXHAUSTIVE"))
exhaustive = pytest.mark.skipif(not ALL, reason="takes minutes: set KEEN_ATTN_EXHAUSTIVE=1")
