"""Running other programs, and finding those in the manual."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_python(code, **environment):
    """In a fresh process, for what happens at import or on first use. Returns its output."""
    search_path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": search_path, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


def run_command(*command):
    """Returns the lines of its output."""
    if isinstance(command[0], str) and shutil.which(command[0]) is None:
        pytest.skip(f"{command[0]} is not on the PATH")
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout.splitlines()


def code_blocks(page, language):
    """Those in a page of the manual, each with the heading of its section."""
    sections = re.split(r"^## (.*)\n", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    return [
        (heading, code)
        for heading, text in zip(["", *sections[1::2]], sections[::2], strict=True)
        for code in re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    ]
