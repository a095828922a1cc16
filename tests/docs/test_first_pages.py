"""The README, the tutorial and the page on switching. Each page's Python blocks are one program."""

import pytest

from helpers.programs import code_blocks, run_python
from surekern._cli import DEFAULT_MODEL


def run_page(page):
    return run_python("\n".join(code for _, code in code_blocks(page, "python")))


def test_the_readme_runs_as_it_stands():
    assert run_page("../README.md").startswith("tensor([")


def test_the_page_on_switching_runs():
    assert len(code_blocks("switching.md", "python")) == 2
    assert run_page("switching.md") == ""


def test_the_tutorial_runs():
    transformers = pytest.importorskip("transformers", reason="the transformers extra is not installed")
    try:
        transformers.AutoConfig.from_pretrained(DEFAULT_MODEL)
    except OSError as error:
        pytest.skip(f"{DEFAULT_MODEL} cannot be downloaded: {str(error).splitlines()[0]}")
    assert "Paris" in run_page("tutorial.md")
