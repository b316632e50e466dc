"""Each DSA family in strict mode, with the head sizes that have kernels, and the training of its indexers."""

import pytest
import torch

pytest.importorskip("transformers")

from dsa_models import ALL, OTHERS, changed, gradients_of, labelled, stock_model  # noqa: E402
from keen_attn.integrations.transformers import register, use_sparse_kernels  # noqa: E402
from transformers_problems import assert_as_near_as_stock, batch, results  # noqa: E402

pytestmark = pytest.mark.gpu

DEVICE, BACKEND, LENGTH = "cuda", "cute", 300
_COMMON = {"index_head_dim": 128, "index_topk": 128, "initializer_range": 0.05}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_CHANGES = {
    "hy_v4_vl_text": _LATENT
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 8, 8]}},
    "glm5_next_text": _LATENT | {"qk_rope_head_dim": 0, "index_topk": 129},
    "deepseek_v4": {"head_dim": 512, "partial_rotary_factor": 0.125, "sliding_window": 40},
}


@pytest.fixture(autouse=True)
def default_options():
    yield
    register()


def model_of(family):
    return stock_model(family, **_COMMON | _CHANGES.get(family, _LATENT))


def strict(model, stage=None):
    register(backend=BACKEND)  # for the dense layers that some families have
    return use_sparse_kernels(model, BACKEND, BACKEND, train_indexer=stage)


def pooled(found):
    """Two models' errors in a few numbers differ by chance, so all parameters that small count as one."""
    small = {name: x.flatten().float() for name, x in found.items() if x.ndim and x.numel() < 16}
    others = {name: x for name, x in found.items() if name not in small}
    return others | ({"small": torch.cat([small[name] for name in sorted(small)])} if small else {})


@pytest.mark.parametrize("family", OTHERS)
def test_training(family):
    inputs = batch("left", LENGTH, DEVICE)
    assert_as_near_as_stock(model_of(family), strict, lambda model: pooled(results(model, inputs)), DEVICE)


@pytest.mark.parametrize("stage", ["warmup", "sparse"])
@pytest.mark.parametrize("family", ALL)
def test_training_the_indexers(family, stage):
    """Beside the torch backend, which the tests on the CPU compare with the loss in plain PyTorch."""
    inputs = labelled(batch("left", LENGTH, DEVICE))

    def run(model):
        output = model(**inputs, use_cache=False)
        return {"indexer_loss": output.indexer_loss} | pooled(gradients_of(model, output.loss))

    register(backend="torch")
    plain = changed(model_of(family), indexer_backend="torch", attention_backend="torch", train_indexer=stage)
    assert_as_near_as_stock(plain, lambda model: strict(model, stage), run, DEVICE)
