"""The examples of the README and the docs run, and their links lead somewhere."""

import logging
import re
import shlex
from pathlib import Path

import pytest

import keen_attn as ka
from keen_attn import cli
from override_tools import no_override_outlives_a_test  # noqa: F401

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    """Each fenced block, padded so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if blocks(page, "python")])
def test_python_examples_run_in_order(page, monkeypatch):
    for extra in ("diffusers", "transformers"):
        if any(f"import {extra}" in block for block in blocks(page, "python")):
            pytest.importorskip(extra)
    logger = logging.getLogger("keen_attn")
    monkeypatch.setattr(logger, "setLevel", logging.Logger("example").setLevel)
    namespace = {}
    for block in blocks(page, "python"):
        if block.lstrip().startswith("ka.") and ") -> " in block:  # signatures, which are not Python
            assert set(re.findall(r"^ka\.(\w+)", block, re.MULTILINE)) <= set(ka.__all__)
        else:
            exec(compile(block, str(page), "exec"), namespace)


def test_the_commands_examples_parse():
    page = ROOT / "docs/command.md"
    lines = re.findall(r"keen-attn (.*)", "".join(blocks(page, "sh") + blocks(page, "dockerfile")))
    commands = {cli._parser().parse_args(shlex.split(line, comments=True)).command for line in lines}
    assert commands == {"info", "check", "precompile", "bench"}


@each(PAGES)
def test_links_name_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
