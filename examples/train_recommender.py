"""Train a small HSTU model to predict each user's next item.

Each user's last item is held out. It is ranked among all the items that the user has not yet seen, by the
model and by popularity.
"""

import argparse
import math
import time
from collections.abc import Callable
from itertools import accumulate, chain
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import interactions
import keen_attn as ka
import training
from interactions import History
from training import count

LAST_BUCKET = 128


def items_of(histories: list[History]) -> Tensor:
    return torch.tensor([event.item for event in chain(*histories)])


def times_of(histories: list[History]) -> Tensor:
    """A row for each history, in which its last timestamp repeats: the next one is not known yet."""
    rows = [torch.tensor([event.time for event in (*history, history[-1])]) for history in histories]
    return pad_sequence(rows, batch_first=True)


class RelativeBias(nn.Module):
    """The HSTU paper's learned bias, by the distance to a key and by its age at the query's next event."""

    def __init__(self, max_length: int) -> None:
        super().__init__()
        self.max_length = max_length
        self.by_position = nn.Parameter(0.02 * torch.randn(2 * max_length - 1))
        self.by_time = nn.Parameter(0.02 * torch.randn(LAST_BUCKET + 1))

    def forward(self, times: Tensor) -> Callable[..., Tensor]:
        """A `score_mod`. No matrix of biases is ever stored, and both tables get their gradients."""

        def score_mod(score: Tensor, user: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            age = (times[user, i + 1] - times[user, j]).abs().clamp(min=1)
            bucket = (age.log() / 0.301).long().clamp(0, LAST_BUCKET)
            return score + self.by_position[j - i + self.max_length - 1] + self.by_time[bucket]

        return score_mod


class Block(nn.Module):
    """One HSTU layer: attention without a softmax, then a gate in place of a feed-forward network."""

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.options = options
        width = options.heads * options.head_dim
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 4 * width)
        self.output = nn.Sequential(nn.Dropout(options.dropout), nn.Linear(width, width))
        self.bias = None if options.no_bias else RelativeBias(options.max_length)

    def forward(self, x: Tensor, offsets: Tensor, times: Tensor) -> Tensor:
        options = self.options
        # Slices of one projection: the kernels read them in place.
        gate, q, k, v = F.silu(self.project(self.norm(x))).unflatten(1, (4, options.heads, -1)).unbind(1)
        attended = ka.hstu_attention(
            q,
            k,
            v,
            offsets,
            scaling_seqlen=options.max_length,
            alpha=options.head_dim**-0.5,
            causal=True,
            score_mod=None if self.bias is None else self.bias(times),
            backend=options.backend,
        )
        return x + self.output(gate.flatten(1) * F.layer_norm(attended.flatten(1), x.shape[1:]))


class Recommender(nn.Module):
    def __init__(self, items: int, options: argparse.Namespace) -> None:
        super().__init__()
        width = options.heads * options.head_dim
        self.items = nn.Embedding(items, width)
        self.positions = nn.Embedding(options.max_length, width)
        for table in (self.items, self.positions):
            nn.init.normal_(table.weight, std=0.02)
        self.dropout = nn.Dropout(options.dropout)
        self.blocks = nn.ModuleList(Block(options) for _ in range(options.layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, histories: list[History], last_only: bool = False) -> Tensor:
        """Scores of all items as the successor of each token, or of each history's last token."""
        device = self.items.weight.device
        # Histories lie end to end with no padding, and the offsets say where each starts.
        tokens, times = items_of(histories).to(device), times_of(histories).to(device)
        positions = torch.cat([torch.arange(len(history)) for history in histories]).to(device)
        offsets = torch.tensor([0, *accumulate(map(len, histories))], dtype=torch.int32, device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            x = self.dropout(self.items(tokens) * self.items.embedding_dim**0.5 + self.positions(positions))
            for block in self.blocks:
                x = block(x, offsets, times)
            if last_only:
                x = x[offsets[1:] - 1]
        # The scores stay in fp32, since bf16 would tie items.
        return self.norm(x) @ self.items.weight.T


def train(model: Recommender, histories: list[History], options: argparse.Namespace) -> float:
    """Return the tokens trained on a second."""
    steps = options.epochs * math.ceil(len(histories) / options.batch_size)
    optimizer, schedule = training.make_optimizer(model, options.lr, steps)
    tokens, seconds = [], []
    model.train()
    with tqdm(total=steps, desc="training", unit="step", mininterval=1) as bar:
        for _ in range(options.epochs):
            for users in torch.randperm(len(histories)).split(options.batch_size):
                start = time.perf_counter()
                batch = [histories[user][-options.max_length - 1 :] for user in users.tolist()]
                successors = items_of([history[1:] for history in batch]).to(options.device)
                loss = F.cross_entropy(model([history[:-1] for history in batch]), successors)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)  # item() waits for the GPU
                bar.update()
                tokens.append(len(successors))
                seconds.append(time.perf_counter() - start)
    warm = slice(1 if steps > 1 else 0, None)  # the first step loads or compiles the kernels
    return sum(tokens[warm]) / sum(seconds[warm])


@torch.no_grad()
def evaluate(score: Callable[[list[History]], Tensor], histories: list[History]) -> tuple[float, float]:
    """HR@10 and NDCG@10 of each history's last item, given `score` of the items before it."""
    ranks = []
    for first in range(0, len(histories), 256):
        batch = histories[first : first + 256]
        for scores, history in zip(score([history[:-1] for history in batch]).cpu(), batch, strict=True):
            # Ties and NaN count against the held-out item, so a model that says nothing earns nothing.
            ahead = ~(scores < scores[history[-1].item])
            ahead[items_of([history])] = False
            ranks.append(int(ahead.sum()))
    hits = [rank for rank in ranks if rank < 10]
    return len(hits) / len(ranks), sum(1 / math.log2(rank + 2) for rank in hits) / len(ranks)


def make_parser() -> argparse.ArgumentParser:
    parser = training.make_parser(__doc__, lr=5e-3)
    add = parser.add_argument
    add("ratings", nargs="?", type=Path, help=f"{interactions.FORMS}; with none, data is generated")
    add("--epochs", type=count, default=25, help="passes over the users")
    add("--batch-size", type=count, default=64, help="users in a step")
    add("--max-length", type=count, default=200, help="how many of a user's latest items the model sees")
    add("--layers", type=count, default=2, help="HSTU layers")
    add("--heads", type=count, default=2, help="attention heads")
    add("--head-dim", type=count, default=32, help="size of a head")
    add("--dropout", type=float, default=0.2, help="share of activations dropped")
    add("--no-bias", action="store_true", help="leave out the learned bias by position and time")
    return parser


def check(options: argparse.Namespace) -> None:
    if not 0 <= options.dropout < 1:
        raise ValueError(f"--dropout must be at least 0 and below 1, got {options.dropout}")
    training.check(options)


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        check(options)
        histories = (
            interactions.read_movielens(options.ratings) if options.ratings else interactions.generate()
        )
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")
    items = 1 + int(items_of(histories).max())
    print(
        f"{options.ratings or 'generated data'}: {len(histories):,} users, {items:,} items, "
        f"{sum(map(len, histories)):,} interactions; device {options.device}, backend {options.backend}",
        flush=True,
    )

    torch.manual_seed(options.seed)
    model = Recommender(items, options).to(options.device)
    known = [history[:-1] for history in histories]
    try:
        speed = train(model, known, options)
    except ka.UnsupportedError as error:
        parser.exit(2, f"error: {error}\n")

    model.eval()
    counts = items_of(known).bincount(minlength=items)
    scorers = {
        "most popular": lambda batch: counts.expand(len(batch), -1),
        "HSTU": lambda batch: model([history[-options.max_length :] for history in batch], last_only=True),
    }
    for name, score in scorers.items():
        hit_rate, ndcg = evaluate(score, histories)
        print(f"{name:12}  HR@10 {hit_rate:.4f}  NDCG@10 {ndcg:.4f}")
    print(f"{speed:,.0f} tokens a second")


if __name__ == "__main__":
    main()
