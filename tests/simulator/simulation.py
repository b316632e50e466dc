"""Sending the library's calls on CPU tensors to simulated kernels."""

import contextlib
import functools
import importlib
import pkgutil
from unittest import mock

import keen_attn.kernels.launch
import keen_attn.ops
from keen_attn.kernels.launch import loading
from keen_attn.ops import backends, repeats
from keen_attn.runtime.devices import Device
from simulator import memory
from simulator.interpreter import Settings
from simulator.launcher import Launcher

_launcher = functools.cache(Launcher)


class Simulation:
    def __init__(self, device, settings):
        self.device, self.settings = device, settings
        self.launches = []

    def load(self, spec, device=None):
        """As `loading.load`, for CPU tensors."""
        launcher = _launcher(spec, self.device.target)
        return lambda *arguments: self.launches.extend(launcher.run(arguments, self.settings))

    def choose(self, backend, x, unsupported, *facts):
        """As `backends.choose`. Only "cute" is simulated, so that references stay in PyTorch.

        `causal_ranges` has no choice of backend, and no facts.
        """
        if (backend != "cute" and facts) or not x.is_cpu:
            return backends.choose(backend, x, unsupported, *facts)
        if reasons := unsupported(self.device.arch, *facts):
            raise backends._refusal(reasons)
        return self.device


def _modules(package):
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in found if not module.ispkg]


def _forget_kernels(modules):
    repeats.forget()
    for module in modules:
        for value in vars(module).values():
            if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == module.__name__:
                value.cache_clear()


@contextlib.contextmanager
def simulate(arch="sm_120a", sm_count=3, **settings):
    """Within this, calls with `backend="cute"` on CPU tensors run the kernels compiled for `arch`."""
    simulation = Simulation(Device(arch, sm_count, arch), Settings(sm_count, **settings))
    launchers = _modules(keen_attn.kernels.launch)
    with contextlib.ExitStack() as stack:
        for module in launchers + _modules(keen_attn.ops):
            for name, real in (("choose", backends.choose), ("load", loading.load)):
                if vars(module).get(name) is real and module not in (backends, loading):
                    stack.enter_context(mock.patch.object(module, name, getattr(simulation, name)))
        stack.enter_context(memory.watched())
        _forget_kernels(launchers)
        stack.callback(_forget_kernels, launchers)
        yield simulation
