"""Remembering verdicts: in this process, and in the kernel cache, whose locks let one of many ranks check."""

import contextlib
import functools
import hashlib
import json
import threading
from pathlib import Path

from keen_attn.first_use import process
from keen_attn.first_use.trial import Gpu, Verdict, identify
from keen_attn.kernels.specs.variant import Variant
from keen_attn.runtime import cache
from keen_attn.runtime.compile import cache_folder, source_is_current

_SUFFIX = ".verdict"

# Also those that the cache lacks: the undecided ones, and all of them if it is read-only.
_met: dict[tuple[Gpu, Variant], Verdict] = {}
_lock = threading.Lock()


def recall(trial: Variant, index: int) -> Verdict | None:
    """Whether the kernel has passed or failed on such a GPU. This starts nothing and waits for nothing."""
    gpu = identify(index)
    if (verdict := _met.get((gpu, trial))) and verdict.outcome != "undecided":
        return verdict
    if (payload := cache.read(_entry(gpu, trial))) is None:
        return None
    verdict = _met[gpu, trial] = _decode(payload)[1]
    return verdict


def obtain(trial: Variant, index: int) -> Verdict:
    """The same, or else the verdict of a check that runs now, here or in another process."""
    gpu, found = identify(index), []

    def check() -> bytes:
        cache.logger.warning("keen-attn: checking %s on this %s, before its first use", trial, gpu.name)
        found.append(process.check(trial, index, gpu))
        return json.dumps([trial.values, found[0]]).encode()

    def keep() -> bool:
        return found[0].outcome != "undecided" and source_is_current()

    with _lock:
        if (verdict := recall(trial, index)) is None:
            verdict = _met[gpu, trial] = _decode(cache.fetch(_entry(gpu, trial), check, keep=keep))[1]
        return verdict


def of_this_process(index: int) -> dict[Variant, Verdict]:
    return {trial: verdict for (gpu, trial), verdict in _met.items() if gpu == identify(index)}


def known(index: int) -> dict[Variant, Verdict]:
    """Every verdict for such a GPU, whichever program needed it."""
    payloads = (cache.read(str(path.relative_to(cache.directory()))) for path in _files(index))
    return dict(map(_decode, filter(None, payloads))) | of_this_process(index)


def forget(index: int) -> None:
    """Have each kernel checked again on such a GPU, as far as the cache can be written."""
    for trial in of_this_process(index):
        del _met[identify(index), trial]
    for path in _files(index):
        with contextlib.suppress(OSError):
            path.unlink()


def _decode(payload: bytes) -> tuple[Variant, Verdict]:
    trial, verdict = json.loads(payload)
    return Variant.of(trial), Verdict(*verdict)


def _files(index: int) -> list[Path]:
    return list((cache.directory() / _folder(identify(index))).glob(f"*{_SUFFIX}"))


def _entry(gpu: Gpu, trial: Variant) -> str:
    return f"{_folder(gpu)}/{hashlib.sha256(ascii(trial.values).encode()).hexdigest()[:24]}{_SUFFIX}"


def _folder(gpu: Gpu) -> str:
    """It lies among the kernels, whose folder stands for their toolchain and source."""
    digest = hashlib.sha256(ascii((tuple(gpu), _own_source())).encode()).hexdigest()
    return f"{cache_folder()}/verdicts-{digest[:24]}"


@functools.cache
def _own_source() -> list[bytes]:
    return [path.read_bytes() for path in sorted(Path(__file__).parent.glob("[!.]*.py"))]
