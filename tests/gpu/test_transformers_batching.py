"""transformers' continuous batching on the kernels, in strict mode."""

import copy
import dataclasses

import pytest
import torch

transformers = pytest.importorskip("transformers")

from keen_attn.integrations.transformers import batching, register  # noqa: E402
from transformers_problems import VOCABULARY, build, keen_twin  # noqa: E402

pytestmark = pytest.mark.gpu

DEVICE, BACKEND, NEW_TOKENS = "cuda", "cute", 20


@pytest.fixture
def table_steps(monkeypatch):
    """The backend of each call of `ka.attention_paged`."""
    register(backend=BACKEND)
    backends, attend = [], batching.attention_paged
    monkeypatch.setattr(
        batching, "attention_paged", lambda *a, **k: backends.append(k["backend"]) or attend(*a, **k)
    )
    yield backends
    register()


def generate(model, prompts, graphs):
    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    settings = {"page_size" if "page_size" in fields else "block_size": 16, "max_blocks_per_request": 32}
    return model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(
            num_blocks=128, max_batch_tokens=256, use_cuda_graph=graphs, **settings
        ),
    )


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
def test_generate_batch_chooses_the_stock_tokens(table_steps, graphs):
    """Rounding may settle a near tie either way, so the stock model judges each token after our earlier ones.

    The longest prompt takes two steps, and the fourth shares its first pages.
    """
    stock = build("llama", hidden_size=256, head_dim=64, initializer_range=0.05).eval()
    stock = stock.to(DEVICE, torch.bfloat16)
    exact = copy.deepcopy(stock).float()
    ids = torch.randint(2, VOCABULARY, (3, 300), generator=torch.Generator().manual_seed(0)).tolist()
    prompts = [ids[0], ids[1][:1], ids[2][:45], ids[0][:70] + ids[1][:3], ids[1][5:8]]

    outputs = generate(keen_twin(stock), prompts, graphs).values()
    assert [output.error for output in outputs] == [None] * len(prompts)
    assert set(table_steps) == {BACKEND}
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output.generated_tokens) == NEW_TOKENS
        tokens = torch.tensor([prompt + output.generated_tokens], device=DEVICE)
        with torch.no_grad():
            truth, rounded = (model(tokens).logits[0, -NEW_TOKENS - 1 : -1] for model in (exact, stock))
        regret = truth.amax(1) - truth.gather(1, tokens[0, -NEW_TOKENS:, None])[:, 0]
        assert regret.max() <= 2 * (rounded - truth).abs().max()
