"""Helpers for the adapters' tests. Their signatures have no `backend`, so a fixture imposes the site's."""

import pytest
import torch

import keen_attn as ka
from keen_attn.ops import backends


@pytest.fixture(autouse=True)
def backend_of_site(site, monkeypatch):
    find = backends._find
    monkeypatch.setattr(backends, "_find", lambda backend, *facts: find(site.backend, *facts))


def impose_function(problem, ends=5):
    """Give an HSTU problem a random mask in NVIDIA's form, and return that form, with its spare columns."""
    rows, generator = len(problem.q), torch.Generator().manual_seed(0)
    func = torch.randint(max(problem.len_k) + 9, (1, ends, rows + 256), generator=generator).sort(1).values
    pairs = [[(0, f[0]), *zip(f[1::2], f[2::2], strict=True)] for f in func[0].T[:rows].tolist()]
    problem.options["mask"] = ka.Intervals(problem.cu_q.new_tensor(pairs))
    return func.to(problem.cu_q)


def differentiate(problem, call):
    """(out, dq, dk, dv) of `call(q, k, v)`."""
    return problem.autograd(lambda q, k, v, *_, **__: call(q, k, v))
