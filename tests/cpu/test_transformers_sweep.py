"""Every language model of transformers gives its stock results under "keen", or is refused and documented."""

import functools

import pytest

pytest.importorskip("transformers")

import keen_attn as ka
from keen_attn.integrations.transformers import attention, register
from small_models import KINDS, small_model
from transformers_problems import batch, distances, results

pytestmark = pytest.mark.filterwarnings("ignore")


def _run(name, implementation):
    model = small_model(name, implementation)
    return [results(model, batch(layout)) for layout in ("whole", "left")]


def _agree(got, wanted):
    return all(gap < 1e-3 for pair in zip(got, wanted, strict=True) for gap in distances(*pair).values())


def _outcome(name):
    try:
        eager = _run(name, "eager")
    except Exception:  # the rule for shrinking does not suit it
        return "untried"
    try:
        got = _run(name, "keen")
    except (ka.UnsupportedError, AttributeError) as error:
        assert "keen" in str(error), name
        return "refused"
    # A few models' own implementations disagree, as where rows of padding feed a recurrence.
    return "same" if _agree(got, eager) or _agree(got, _run(name, "sdpa")) else "wrong"


def test_each_model_matches_or_is_listed(pytestconfig, monkeypatch):
    def counted(name, *arguments, **options):
        callers.add(name)
        return ka.attention(*arguments, **options)

    register()
    callers, outcomes = set(), {}
    for name in KINDS:
        monkeypatch.setattr(attention, "attention", functools.partial(counted, name))
        outcomes[name] = _outcome(name)
    page = (pytestconfig.rootpath / "docs/transformers.md").read_text()
    assert not [name for name, outcome in outcomes.items() if outcome == "wrong"]
    assert not [
        name for name, outcome in outcomes.items() if outcome == "refused" and f"`{name}`" not in page
    ]
    assert sum(outcomes[name] == "same" for name in callers) >= 140
