"""Softmax attention over long contexts: its errors beside PyTorch's, and what redoing heads costs.

An error is the worst relative L2 error of a head's dq, dk and dv against fp64. Times are of both passes.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor

import keen_attn as ka
import measure
import softmax_oracle as oracles
from keen_attn.kernels.launch.softmax import tally_verdicts
from measure import Table

DEVICE, BACKEND = "cuda", "cute"
BF16, FP16 = torch.bfloat16, torch.float16
# dtype, tokens, causal, offset
INPUTS = [
    (BF16, 4096, False, 1),
    (BF16, 32768, False, 1),
    (BF16, 32768, True, 4),
    (BF16, 131072, False, 1),
    (BF16, 131072, False, 4),
    (FP16, 32768, False, 1),
    (FP16, 131072, False, 1),
]
TIMED_TOKENS, TIMED_HEADS, OFFSETS = 32768, 8, [0, 1, 4, 16]
LLAMA = {"vocab_size": 256, "hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 4}
VERDICTS = "kept", "mean key", "centered"


def contenders() -> dict[str, Callable[..., Tensor]]:
    ours = partial(ka.scaled_dot_product_attention, backend=BACKEND)
    return {
        "high": ours,
        "highest": partial(ours, precision="highest"),
        "sdpa": F.scaled_dot_product_attention,
    }


def gradients(attention: Callable[..., Tensor], inputs: list[Tensor], causal: bool) -> tuple[Tensor, ...]:
    """`inputs` are q, k, v and dout, each `[1, H, S, D]`."""
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    return torch.autograd.grad(attention(*leaves, is_causal=causal), leaves, inputs[3])


def worst_errors(inputs: list[Tensor], causal: bool) -> dict[str, float]:
    heads = zip(*(x[0] for x in inputs), strict=True)
    truths = [oracles.long_oracle(*head, causal) for head in heads]
    errors = {}
    for who, attention in contenders().items():
        found = zip(*(x[0] for x in gradients(attention, inputs, causal)), strict=True)
        errors[who] = max(
            max(oracles.errors(*pair, inputs[0].dtype)) for pair in zip(found, truths, strict=True)
        )
    return errors


def verdicts(inputs: list[Tensor], causal: bool) -> dict[str, float]:
    with tally_verdicts(DEVICE) as tally:
        gradients(contenders()["high"], inputs, causal)
    return dict(zip(VERDICTS, tally.tolist(), strict=True))


def errors() -> None:
    title = f"{torch.cuda.get_device_name()}, one head of 128, with an offset on all keys and all values."
    table = Table(title, {"input": 40}, dict.fromkeys(contenders(), ".1e") | dict.fromkeys(VERDICTS, "d"))
    for dtype, tokens, causal, offset in INPUTS:
        inputs = [x.to(DEVICE)[None, None] for x in oracles.with_offsets(tokens, tokens, offset, dtype)]
        name = f"{str(dtype)[6:]}, {tokens:,}{', causal' * causal}, offset {offset}"
        table.row(name, figures=worst_errors(inputs, causal) | verdicts(inputs, causal))


def offsets() -> None:
    columns = {"ms": ".2f", "over offset 0": ".3f"} | dict.fromkeys(VERDICTS, "d")
    table = Table(f"{TIMED_HEADS} bf16 heads of 128 at {TIMED_TOKENS:,} tokens.", {"input": 17}, columns)
    q, k, v, dout = torch.randn(4, 1, TIMED_HEADS, TIMED_TOKENS, 128, device=DEVICE)
    shifts = torch.randn(2, 1, TIMED_HEADS, 1, 128, device=DEVICE)
    inputs = {n: [x.to(BF16) for x in (q, k + n * shifts[0], v + n * shifts[1], dout)] for n in OFFSETS}
    for causal in (False, True):
        calls = {str(n): partial(gradients, contenders()["high"], x, causal) for n, x in inputs.items()}
        times = measure.in_turn_ms(calls)
        for n, x in inputs.items():
            figures = {"ms": times[str(n)], "over offset 0": times[str(n)] / times["0"]}
            table.row(f"offset {n}{', causal' * causal}", figures=figures | verdicts(x, causal))


def training(steps: int, tokens: int) -> None:
    """A new byte-level Llama learns Python's language reference. Each layer's call is repeated alone."""
    import transformers

    from keen_attn.integrations.transformers import register

    register(backend=BACKEND)
    attend, layers = transformers.AttentionInterface()["keen"], []

    def recording(module: torch.nn.Module, *arguments: Tensor, **options: object) -> tuple[Tensor, None]:
        out, _ = attend(module, *arguments, **options)
        layers.append(inputs := [x.detach().to(out.dtype) for x in arguments[:3]])
        out.register_hook(lambda dout: inputs.append(dout.transpose(1, 2)))
        return out, None

    transformers.AttentionInterface.register("keen", recording)
    config = transformers.LlamaConfig(num_hidden_layers=4, attn_implementation="keen", **LLAMA)
    model = transformers.LlamaForCausalLM(config).to(DEVICE)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    text = torch.tensor(list("\n\n".join(topics.values()).encode()), device=DEVICE)

    columns = {"loss": ".2f"} | dict.fromkeys(contenders(), ".1e") | dict.fromkeys(VERDICTS, "d")
    title = f"A 4-layer Llama on {tokens:,} tokens: the worst head at a step, and all heads and times so far."
    table = Table(title, {"step": 4}, columns | {"time over random": ".3f"})
    counts, times = dict.fromkeys(VERDICTS, 0), [0.0, 0.0]
    for step in range(steps + 1):
        ids = text[torch.randint(len(text) - tokens, ()) :][None, :tokens]
        with torch.autocast(DEVICE, BF16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimiser.step(), optimiser.zero_grad()
        for inputs in layers:
            counts = {name: counts[name] + count for name, count in verdicts(inputs, True).items()}
            for i, own in enumerate((inputs, [torch.randn_like(x) for x in inputs])):
                times[i] += measure.long_ms(partial(gradients, contenders()["high"], own, True), 3)
        if step in (0, 5, 10, 20) or step % 50 == 0:
            found = [worst_errors(inputs, True) for inputs in layers]
            worst = {who: max(errors[who] for errors in found) for who in found[0]}
            figures = {"loss": loss.item(), "time over random": times[0] / times[1]}
            table.row(str(step), figures=figures | worst | counts)
        layers.clear()
    register(backend=BACKEND)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["errors", "offsets", "training"]
    parser.add_argument("--sections", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--steps", type=int, default=200, help="of training, which needs transformers")
    parser.add_argument("--tokens", type=int, default=16384, help="in each of those")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.exit(2, "error: the benchmarks need a GPU, and PyTorch finds none\n")
    sections = {
        "errors": errors,
        "offsets": offsets,
        "training": partial(training, options.steps, options.tokens),
    }
    return measure.run_sections({name: sections[name] for name in options.sections})


if __name__ == "__main__":
    sys.exit(main())
