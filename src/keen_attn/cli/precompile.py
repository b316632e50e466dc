"""`keen-attn precompile`: filling the kernel cache in parallel, with no GPU."""

import itertools
import multiprocessing
import os
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch

from keen_attn.cli import scores
from keen_attn.cli.catalog import KERNELS, Sizes
from keen_attn.cli.worker import compile_quietly
from keen_attn.kernels.launch.program import Program
from keen_attn.kernels.specs import KernelSpec
from keen_attn.runtime import cache
from keen_attn.runtime.compile import Spec, missing_toolchain
from keen_attn.runtime.empty_kernel import EmptyKernel

_MOST_JOBS = (
    8  # a compiler's process is large, and a container may see many more cores than it has memory for
)


def run(options: Namespace) -> int:
    work, skipped = select(options)
    for line in skipped:
        print(f"Skipped {line}")
    if not work:
        raise SystemExit("keen-attn: no kernel matches these options")
    if options.dry_run:
        print(*(f"{spec} for {target}" for spec, target in work), sep="\n")
        return 0
    if problem := missing_toolchain():
        raise SystemExit(f"keen-attn: {problem}")
    _check_writable()

    programs: list[tuple[Spec, str]] = [(Program(spec), target) for spec, target in work]
    programs += [(EmptyKernel(), target) for target in dict.fromkeys(target for _, target in work)]
    jobs = min(options.jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS), len(programs))
    print(f"Compiling {len(programs)} kernels into {cache.directory()}, {jobs} at a time", flush=True)
    start, failures = time.monotonic(), 0
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(compile_quietly, *program): program for program in programs}
        for done, future in enumerate(as_completed(futures), 1):
            spec, target = futures[future]
            error = future.exception()
            outcome = f"FAILED: {error}" if error else future.result()
            failures += error is not None
            print(f"[{done}/{len(programs)}] {spec} for {target}: {outcome}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    seconds = time.monotonic() - start
    print(f"{len(programs) - failures} of {len(programs)} kernels are ready, after {seconds:.0f} s")
    return 1 if failures else 0


def select(options: Namespace) -> tuple[list[tuple[KernelSpec, str]], list[str]]:
    """The distinct kernels that the options name, each with its target, and why others were left out."""
    dtypes = [getattr(torch, name) for name in options.dtypes]
    axes = dtypes, options.head_dims, options.masks, options.page_sizes, options.index_heads
    changes = map(scores.parse, options.scores)
    every_size = list(itertools.starmap(Sizes, itertools.product(*axes, options.latent_dims, changes)))
    work, skipped = [], []
    for target, operator, sizes in itertools.product(options.arch, options.operators, every_size):
        if reasons := KERNELS[operator].unsupported(target, sizes):
            skipped += [f"{operator} for {target}: {reason}" for reason in reasons]
        else:
            work += [(spec, target) for spec in KERNELS[operator].specs(target, sizes)]
    return list(dict.fromkeys(work)), list(dict.fromkeys(skipped))


def _check_writable() -> None:
    """The cache itself only warns of this, and the command would then have done nothing."""
    folder = cache.directory()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SystemExit(
            f"keen-attn: cannot write to {folder} ({error.strerror}): choose another KEEN_ATTN_CACHE_DIR"
        ) from None
