"""Two OpenMP runtimes in a process would each keep threads spinning on the same cores."""

import pytest

from helpers.programs import run_python


@pytest.mark.parametrize("modules", ["surekern, torch", "torch, surekern"])
def test_pytorch_and_surekern_share_their_threads(modules):
    code = f"""
        import os, {modules}
        torch.set_num_threads(3)
        surekern.set_num_threads(3)
        x = torch.ones(512, 4096).exp()
        threads = set(os.listdir("/proc/self/task"))
        surekern.rms_norm(x)
        runtimes = {{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}}
        print(len(runtimes), "runtime,", len(set(os.listdir("/proc/self/task")) - threads), "new threads")
    """
    assert run_python(code) == "1 runtime, 0 new threads"
