"""Threads, instruction sets and the environment's settings."""

import platform
import re
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.checks import assert_same_bits
from helpers.programs import run_python
from surekern import _core


@pytest.mark.usefixtures("restore_threads")
def test_the_thread_count_can_be_set():
    for threads in (1, 5):
        sk.set_num_threads(threads)
        assert sk.get_num_threads() == sk.info()["threads"] == threads


def test_a_thread_that_flushes_subnormals_changes_no_bit():
    tiny, weight = torch.full((4096, 1, 256), 1e-20), torch.full((1, 4), 1e-20)
    logits = torch.tensor([[-3.6e-43, -5, -6], [3.6e-43, -5, -6], [0, -torch.inf, 1]])

    def results():
        draws = [sk.sample(logits, temperature=temperature, seed=1) for temperature in (0, 3e38)]
        return sk.causal_conv1d(tiny, weight), sk.filtered_probs(logits, top_k=2), *draws

    expected = results()
    torch.set_flush_denormal(True)
    try:
        flushing = results()
        assert (weight * weight == 0).all()  # the caller's mode is as it was
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(flushing, expected)
    assert expected[0].all()
    assert expected[2].tolist() == [0, 0, 2]


def test_a_bad_thread_count_is_refused():
    with pytest.raises(ValueError, match="n is 0, but must be from 1 to"):
        sk.set_num_threads(0)
    with pytest.raises(TypeError, match="n is of type float"):
        sk.set_num_threads(2.0)


def test_cpu_work_releases_the_gil():
    q = np.ones((1, 3000, 8, 64), np.float32)
    out = np.zeros_like(q)
    worker = threading.Thread(target=sk.attention, args=(q, q, q), kwargs={"out": out})
    worker.start()
    saw_it_half_done = False
    while worker.is_alive():
        written = out[0, ::50, :, 0].astype(bool)
        saw_it_half_done |= written.any() and not written.all()
        time.sleep(0.001)
    assert saw_it_half_done


def test_a_forked_child_can_use_threads():
    code = """
        import os, signal
        import numpy as np, surekern as sk
        sk.set_num_threads(4)
        x = np.ones((512, 4096), np.float32)
        sk.rms_norm(x)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int(not np.allclose(sk.rms_norm(x), 1)))
        print(os.wait()[1])
    """
    assert run_python(code) == "0"


def test_importing_surekern_imports_no_framework():
    code = "import sys, surekern; print([m for m in ('torch', 'jax', 'cupy', 'rich') if m in sys.modules])"
    assert run_python(code) == "[]"


def test_the_instruction_set_can_be_capped():
    def chosen(cap):
        return run_python("import surekern; print(surekern.info()['instruction_set'])", SUREKERN_CPU=cap)

    order = ["baseline", "neon"] if platform.machine() == "aarch64" else ["baseline", "avx2", "avx512"]
    libraries = Path(_core.__file__).parent / "lib"
    usable = [
        name
        for name in order[: order.index(chosen("")) + 1]
        if (libraries / f"libsurekern_{name}.so").exists()
    ]
    for number, cap in enumerate(order):
        if allowed := [name for name in usable if name in order[: number + 1]]:
            assert chosen(cap) == allowed[-1]
        else:
            with pytest.raises(AssertionError, match="install it again with SUREKERN_INSTRUCTION_SETS=all"):
                chosen(cap)
    choices = f"{', '.join(order[:-1])} or {order[-1]}"
    with pytest.raises(AssertionError, match=f"SUREKERN_CPU is 'sse9', but must be {choices}"):
        chosen("sse9")


def test_the_attention_kernel_can_be_capped(cuda):
    code = """
        import torch, surekern as sk
        q = torch.ones(1, 200, 1, 64, device="cuda", dtype=torch.float16)
        with torch.profiler.profile() as profile:
            sk.attention(q, q, q).cpu()
        print([event.name for event in profile.events()])
    """
    fastest = "hopper" if torch.cuda.get_device_capability() == (9, 0) else "portable"
    for cap in ("", "portable", "general"):
        assert f"attention_{cap or fastest}_kernel" in run_python(code, SUREKERN_ATTENTION=cap)


def test_the_log_has_a_line_for_each_distinct_plan(cuda):
    code = """
        import os, torch, surekern as sk
        os.dup2(1, 2)
        for length, softcap in [(200, None), (400, None), (200, 30.0)]:
            q = torch.ones(1, length, 1, 128, device="cuda", dtype=torch.float16)
            sk.attention(q, q, q, softcap=softcap)
    """
    plain, with_options = run_python(code, SUREKERN_LOG="1").splitlines()
    assert re.match(r"surekern: fmha::attention_\w+_kernel<Float16, .*>: \d+ blocks of \d+ threads", plain)
    assert with_options.partition(">:")[0] != plain.partition(">:")[0]
    assert run_python(code) == ""


def test_an_unknown_attention_kernel_is_refused():
    with pytest.raises(AssertionError, match="SUREKERN_ATTENTION is 'fast', but must be portable or general"):
        run_python("import surekern", SUREKERN_ATTENTION="fast")


def test_checked_mode_raises_for_values_on_the_gpu(cuda):
    code = """
        import torch, surekern as sk
        q = torch.ones(2, 8, 1, 64, device="cuda")
        lengths = torch.tensor([8, 0, 100, 0], device="cuda")
        print(int(sk.attention(q, q, q, kv_lens=lengths[:2]).sum()))
        for call in (
            lambda: sk.attention(q, q, q, kv_lens=lengths[::2]),
            lambda: sk.sample(q[:, 0, 0], top_p=torch.tensor([0.5, 2], device="cuda")),
        ):
            try:
                call()
            except ValueError as error:
                print(error)
    """
    assert run_python(code, SUREKERN_CHECK="1").splitlines() == [
        "512",
        "attention: kv_lens[1] is 100, but must be from 0 to 8",
        "sample: top_p[1] is 2, but must be from 0 to 1",
    ]
