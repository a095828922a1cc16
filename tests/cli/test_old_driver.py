"""A GPU whose driver is too old for PyTorch, which still counts it."""

from helpers.programs import ROOT, run_python

WITH_OLD_DRIVER = """
    import sys, torch, surekern
    def refuse(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old")
    torch.cuda.init = torch.cuda.get_device_capability = refuse
    torch.cuda.device_count, torch.cuda.is_available = lambda: 1, lambda: False
    info = surekern.info() | {"cuda_architectures": ["sm_80"]}
    surekern.info, sys.stderr = lambda: info, sys.stdout
"""


def test_a_command_uses_the_cpu_and_says_why():
    said = run_python(f"""{WITH_OLD_DRIVER}
    from surekern._cli.devices import choose_device
    print(choose_device(None))
    """).splitlines()
    assert said[0].startswith("surekern: using the CPU, because")
    assert "driver on your system is too old" in said[0]
    assert said[1] == "cpu"


def test_the_tests_fail_and_say_why():
    code = f"""{WITH_OLD_DRIVER}
    import pytest
    print(int(pytest.main(["--require-gpu", "--collect-only", "{ROOT}/tests/cache"])))
    """
    said = run_python(code, CUDA_VISIBLE_DEVICES="0")
    assert "its tests cannot run" in said
    assert "driver on your system is too old" in said
    assert said.splitlines()[-1] != "0"
