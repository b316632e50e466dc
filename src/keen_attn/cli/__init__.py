"""The `keen-attn` command's arguments. Each subcommand is a module, imported late since it needs torch."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from keen_attn import __version__
from keen_attn.runtime import targets

OPERATORS = (
    "hstu",
    "hstu-paged",
    "softmax",
    "softmax-scores",
    "softmax-paged",
    "dense-mla",
    "indexer",
    "indexer-paged",
    "sparse-mla",
    "sparse-paged",
    "indexer-loss",
    "warmup-loss",
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return import_module(f"{__name__}.{options.command}").run(options)
    except KeyboardInterrupt:
        print("keen-attn: interrupted", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="keen-attn", description="Attention kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"keen-attn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    command("info", "show the versions, the GPUs, the kernel that each operator would get, and the cache")
    check = command("check", "compare each operator with an fp64 reference; exit with 1 on a failure")
    precompile = command("precompile", "fill the kernel cache, with no need of a GPU")
    bench = command("bench", "time each operator beside PyTorch")

    for each in (check, precompile, bench):
        _add_list(each, "--operators", "which ones", OPERATORS, choices=OPERATORS)
    for each in (check, bench):
        each.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
        each.add_argument(
            "--backend",
            choices=("auto", "cute", "torch"),
            default="auto",
            help="with cute, an operator that has no kernel fails (default: auto)",
        )
        each.add_argument("--length", type=_length, help="tokens in each of two sequences")
    check.add_argument(
        "--recheck", action="store_true", help="on Blackwell, forget the verdicts of first-use checks first"
    )

    precompile.add_argument(
        "--arch", nargs="+", type=_target, required=True, help="GPU architectures, such as sm_90"
    )
    dtypes, masks = ("bfloat16", "float16", "float8_e4m3fn"), ("band", "targets", "intervals", "boolean")
    _add_list(precompile, "--dtypes", "of the operands", dtypes[:1], choices=dtypes)
    _add_list(
        precompile, "--head-dims", "of HSTU and softmax attention, as D or D/Dv", (64, 128), type=_sizes
    )
    _add_list(precompile, "--masks", "band covers none, causal and window", masks[:1], choices=masks)
    summary = "softcap, sink, dropout, lse, or a dict of keywords as MODULE:NAME; + joins those of one call"
    _add_list(precompile, "--scores", summary, ("plain",))
    pages = [2**exponent for exponent in range(9)]
    _add_list(precompile, "--page-sizes", "of the paged functions", (32,), type=int, choices=pages)
    _add_list(precompile, "--index-heads", "of the indexer", (32, 64), type=_count)
    _add_list(precompile, "--latent-dims", "of MLA and the indexer's loss", (576,), type=_count)
    precompile.add_argument("--jobs", type=_count, help="processes (default: one for each core, up to 8)")
    precompile.add_argument("--dry-run", action="store_true", help="list the kernels and compile nothing")
    return parser


def _add_list(
    parser: argparse.ArgumentParser, flag: str, summary: str, default: Sequence[object], **keywords: Any
) -> None:
    words = [str(value) for value in default]
    if "choices" in keywords:
        summary += f"; any of {' '.join(map(str, keywords['choices']))}"
    parser.add_argument(
        flag,
        nargs="+",
        default=[keywords.get("type", str)(word) for word in words],
        metavar="X",
        help=f"{summary} (default: {'all' if default == keywords.get('choices') else ' '.join(words)})",
        **keywords,
    )


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"must be a whole number from {least}, got {text!r}")
    return int(text)


def _length(text: str) -> int:
    """Below 16 a sparse row would keep one key, and its gradients would be zero."""
    return _count(text, 16)


def _sizes(text: str) -> tuple[int, int]:
    head_dim, slash, value_dim = text.partition("/")
    return _count(head_dim), _count(value_dim if slash else head_dim)


def _target(text: str) -> str:
    if (target := targets.parse(text)) is None:
        raise argparse.ArgumentTypeError(f"must be a GPU architecture such as sm_90 or 9.0, got {text!r}")
    return target
