"""Running one check in a process of its own, and reading a verdict from how that ends.

The child appends lines to a file: `STARTED` when all is compiled and only the kernel is left, then a verdict.
Whatever goes wrong before the first is not the kernel's fault.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from keen_attn.first_use.trial import Gpu, Verdict
from keen_attn.kernels.specs.variant import Variant

SWITCH = "KEEN_ATTN_FIRST_USE_CHECK"
STARTED = "started"

# In seconds. The kernel needs milliseconds, but other processes may share the GPU.
_SETUP_LIMIT, _KERNEL_LIMIT = 600, 60
_GRACE = 10  # for a process to end

# It must import this very copy of the library, wherever that was found.
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from keen_attn.cli import trial; trial.main(sys.argv[1])"


def check(trial: Variant, index: int, gpu: Gpu) -> Verdict:
    try:
        with tempfile.TemporaryDirectory(prefix="keen-attn-") as folder:
            progress, log = Path(folder, "progress"), Path(folder, "log")
            progress.touch()
            status = _run(
                [trial.values, index, gpu, str(progress), _SETUP_LIMIT, _KERNEL_LIMIT], gpu.arch, log
            )
            return _judge(status, progress.read_text().splitlines(), log.read_text(errors="replace"))
    except OSError as error:
        return Verdict("undecided", f"its process could not start: {error}")


def _run(request: object, arch: str, log: Path) -> int:
    """The exit status. The child times itself with an alarm, so it ends even if this process has."""
    command = [sys.executable or "", "-c", _PROGRAM, json.dumps(request), *map(str, sys.path)]
    environment = os.environ | {SWITCH: "0", "KEEN_ATTN_ARCH": arch}
    with log.open("wb") as output:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )
    try:
        return child.wait(_SETUP_LIMIT + _KERNEL_LIMIT + _GRACE)
    except subprocess.TimeoutExpired:
        return -signal.SIGALRM
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a stuck driver can hold even a killed process
            child.wait(_GRACE)


def _judge(status: int, progress: list[str], log: str) -> Verdict:
    with contextlib.suppress(IndexError, ValueError):
        return Verdict(*json.loads(progress[-1]))
    started = STARTED in progress
    if status == -signal.SIGALRM:
        if started:
            return Verdict("failed", f"it did not end within {_KERNEL_LIMIT} s")
        return Verdict("undecided", f"it was not ready to run within {_SETUP_LIMIT} s")
    ending = f"status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
    last_words = "".join(f": {line[:300]}" for line in log.strip().splitlines()[-1:])
    # Other signals come from outside: a user, a scheduler, or a machine that is out of memory.
    crashes = signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGTRAP, signal.SIGFPE
    is_fault = started and (status > 0 or -status in crashes)
    return Verdict("failed" if is_fault else "undecided", f"its process ended with {ending}{last_words}")
