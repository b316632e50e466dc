"""Sending the library's calls on CPU tensors to simulated kernels."""

import contextlib
import functools
import importlib
import pkgutil
from unittest import mock

import keen_attn.kernels.launch
from keen_attn.kernels.launch import loading
from keen_attn.kernels.launch.mailbox import mailbox
from keen_attn.ops import backends, repeats
from keen_attn.runtime.devices import Device
from simulator import memory
from simulator.interpreter import Settings
from simulator.launcher import Launcher

_launcher = functools.cache(Launcher)
_find = backends._find


class Simulation:
    def __init__(self, device, settings):
        self.device, self.settings = device, settings
        self.launches, self.specs = [], set()

    def load(self, spec, device=None):
        """As `loading.load`, for CPU tensors."""
        self.specs.add(spec)
        launcher = _launcher(spec, self.device.target)
        return lambda *arguments: self.launches.extend(launcher.run(arguments, self.settings))

    def find(self, backend, x, unsupported, *facts):
        """As `backends._find`. Only "cute" is simulated, so that references stay in PyTorch.

        `causal_ranges` has no choice of backend, and no facts.
        """
        if (backend != "cute" and facts) or not x.is_cpu:
            return _find(backend, x, unsupported, *facts)
        if reasons := unsupported(self.device.arch, *facts):
            raise backends._refusal(reasons)
        return self.device


def _modules(package):
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in found if not module.ispkg]


@contextlib.contextmanager
def simulate(arch="sm_120a", sm_count=3, **settings):
    """Within this, calls with `backend="cute"` on CPU tensors run the kernels compiled for `arch`."""
    simulation = Simulation(Device(arch, sm_count, arch), Settings(sm_count, **settings))
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(backends, "_find", simulation.find))
        for module in _modules(keen_attn.kernels.launch):
            if vars(module).get("load") is loading.load and module is not loading:
                stack.enter_context(mock.patch.object(module, "load", simulation.load))
        stack.enter_context(memory.watched())
        mailbox._memory.data_ptr()  # its address may have been taken before anyone watched
        repeats.forget()
        stack.callback(repeats.forget)
        yield simulation
