"""What the benchmarks of whole models share: text to learn, a timed training step, and their preamble."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from types import ModuleType

import torch
import transformers
from torch import Tensor

import keen_attn as ka
from measure import Table

DEVICE, DTYPE, BACKEND = "cuda", torch.bfloat16, "cute"
WARM_UP = 2  # steps that compile, and are not timed


def text(step: int, batch: int, tokens: int) -> Tensor:
    """`[batch, tokens]` bytes of the language reference that ships with Python. Each step reads on."""
    data = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
    places = torch.arange(step * batch * tokens, (step + 1) * batch * tokens) % len(data)
    return data[places].long().view(batch, tokens).to(DEVICE)


def build(config: transformers.PreTrainedConfig, implementation: str | None) -> torch.nn.Module:
    """A language model with the same random weights every time."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, dtype=DTYPE
        ).train()


def adam(model: torch.nn.Module, rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], rate, fused=True)


def step(loss_of: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> tuple[float, float]:
    """Take a step. Return its loss, and its milliseconds on the wall clock, so that host time counts."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    loss = loss_of()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    return loss.item(), 1e3 * elapsed


def race(
    title: str,
    models: dict[str, torch.nn.Module],
    loss_of: Callable[[torch.nn.Module, dict[str, Tensor]], Tensor],
    inputs: Callable[[int], dict[str, Tensor]],
    options: argparse.Namespace,
) -> None:
    """Train the models "keen" and "sdpa" in turn on each step's inputs. Print each step, and the median."""
    optimizers = {name: adam(model, options.rate) for name, model in models.items()}
    formats = {"keen loss": ".4f", "sdpa loss": ".4f", "keen ms": ".1f", "sdpa ms": ".1f"}
    table, rows = Table(title, {"step": 4}, formats), []
    for number in range(options.steps):
        batch, row = inputs(number), {}
        for name, model in models.items():
            row[f"{name} loss"], row[f"{name} ms"] = step(partial(loss_of, model, batch), optimizers[name])
        table.row(str(number), figures=row)
        rows.append(row)

    ms = {key: statistics.median(row[key] for row in rows[WARM_UP:]) for key in ("keen ms", "sdpa ms")}
    gap = torch.tensor([row["keen loss"] - row["sdpa loss"] for row in rows]).abs().max().item()
    formats = {"keen ms": ".1f", "sdpa ms": ".1f", "keen / sdpa": ".3f", "largest loss gap": ".1e"}
    figures = ms | {"keen / sdpa": ms["keen ms"] / ms["sdpa ms"], "largest loss gap": gap}
    Table("Median step.", {}, formats).row(figures=figures)


def begin(
    parser: argparse.ArgumentParser, limits: dict[str, tuple[int, int]], library: ModuleType = transformers
) -> None:
    """Check each flag's `(value, least value)` and that there is a GPU, then say what will run."""
    for flag, (value, least) in limits.items():
        if value < least:
            parser.error(f"--{flag} must be at least {least}, got {value}")
    if not torch.cuda.is_available():
        parser.exit(2, "error: the benchmarks need a GPU, and PyTorch finds none\n")
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"{library.__name__} {library.__version__}, keen-attn {ka.__version__}, {DTYPE}, random weights"
    )
