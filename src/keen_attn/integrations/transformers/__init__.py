"""keen-attn in Hugging Face transformers."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        f"{__name__} needs transformers: pip install 'transformers>=5.17,<6'", name="transformers"
    )

from keen_attn.integrations.transformers.attention import register
from keen_attn.integrations.transformers.sparse import use_sparse_kernels

__all__ = ["register", "use_sparse_kernels"]
