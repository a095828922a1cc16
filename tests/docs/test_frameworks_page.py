"""The examples in docs/frameworks.md and docs/transformers.md, each of which asserts what it shows."""

import importlib
import re
import socket
import sys

import pytest

from helpers.programs import code_blocks, run_command

EXAMPLES = (
    code_blocks("frameworks.md", "python")
    + code_blocks("transformers.md", "python")
    + code_blocks("scan.md", "python")[1:]
)


def test_every_section_has_an_example():
    assert {heading for heading, _ in EXAMPLES} >= {
        "PyTorch",
        "torch.export",
        "Profiling and counting",
        "JAX",
        "CuPy and other DLPack arrays",
        "torch.distributed",
        "",  # the top of the page on transformers
        "Packed documents",
        "The attention alone",
    }


@pytest.mark.parametrize(("heading", "code"), EXAMPLES, ids=[heading for heading, _ in EXAMPLES])
def test_an_example_runs(heading, code, tmp_path, monkeypatch):
    for module in re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE):
        pytest.importorskip(module, reason=f"{module} is not installed")
    assert "assert" in code
    (tmp_path / "example.py").write_text(code)
    if heading != "torch.distributed":
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "example", raising=False)
        importlib.import_module("example")
        return
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    run_command(sys.executable, "-m", *launcher, tmp_path / "example.py")
