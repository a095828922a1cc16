"""Builds and runs the C++ programs in this folder against the installed headers."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import surekern as sk

HERE = Path(__file__).parent
USER_PROGRAM_PRINTS = [
    "rms_norm 2",
    f"rms_norm_backward {sum(range(201))}",
    "layer_norm: weight has shape (3,), but x's last axis is 64",
    f"causal_conv1d {2 * (197 + 198 + 199 + 200)}",
    f"causal_conv1d_backward {2 * (1 + 2 + 3 + 4)}",
    "sample 77777",
    "sample_slots 77777 at step 1 with top_p 0.25",
    "attention 100.5",
    "varlen_attention 198.5",
    f"varlen_attention_backward {200 // 4}",
    "merge_attention 99.25",
]


def run(*command):
    if shutil.which(command[0]) is None:
        pytest.skip(f"{command[0]} is not on the PATH")
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout.splitlines()


def test_launch_plans_and_random_bits(tmp_path):
    flags = ["-std=c++17", "-fsanitize=address,undefined", "-fno-sanitize-recover", f"-I{sk.get_include()}"]
    run("g++", *flags, HERE / "core_test.cpp", "-o", tmp_path / "test")
    assert run(tmp_path / "test") == []


def test_a_cmake_project_finds_the_headers_in_the_wheel(tmp_path):
    run("cmake", "-S", HERE, "-B", tmp_path, f"-Dsurekern_DIR={sk.get_cmake_dir()}")
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "user_program") == USER_PROGRAM_PRINTS


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("target", ["-arch=sm_80", "-gencode=arch=compute_90a,code=sm_90a"])
def test_a_cuda_program(target, tmp_path):
    """On Hopper, the first target runs the kernels that other GPUs get."""
    if "90a" in target and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    flags = ["-std=c++17", "-x", "cu", target, "-Werror=all-warnings", f"-I{sk.get_include()}"]
    run("nvcc", *flags, HERE / "user_program.cpp", "-o", tmp_path / "program")
    assert run(tmp_path / "program") == USER_PROGRAM_PRINTS
