"""cpp/examples and the examples in docs/cpp.md, built as outside projects."""

import os
import re
import shutil
import tarfile

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.programs import ROOT, code_blocks, run_command

WARNINGS = "-Wall -Wextra -Wpedantic -Werror"


def assert_prints_a_draw_from_the_layer(program, tolerance):
    x, taps = (np.sin(0.37 * np.arange(np.prod(shape))).reshape(shape) for shape in ((200, 256), (256, 4)))
    y = sk.reference.causal_conv1d(sk.reference.rms_norm(x).T[None], taps, activation="silu")
    heads = y[0].T.reshape(1, 200, 4, 64)
    values = sk.reference.selective_scan(
        heads, np.full((1, 200, 4), 1 / 2048), np.full(4, -256.0), heads, heads
    )
    logits = sk.reference.attention(heads, heads, values, causal=True)[0, -1].ravel()
    (line,) = run_command(program)
    token, logit = re.fullmatch(r"token (\d+) has logit (\S+)", line).groups()
    assert float(logit) == pytest.approx(logits[int(token)], abs=tolerance)
    assert float(logit) >= np.sort(logits)[-5] - tolerance


def from_an_install(folder):
    run_command("cmake", "-S", ROOT, "-B", folder / "surekern")
    run_command("cmake", "--install", folder / "surekern", "--prefix", folder / "prefix")
    return f"-DCMAKE_PREFIX_PATH={folder / 'prefix'}"


def from_the_wheel(folder):
    return f"-Dsurekern_DIR={sk.get_cmake_dir()}"


def fetched(folder):
    with tarfile.open(folder / "surekern.tar", "w") as archive:
        for name in ("CMakeLists.txt", "include"):
            archive.add(ROOT / name, f"surekern/{name}")
    return f"-DSUREKERN_ARCHIVE={(folder / 'surekern.tar').as_uri()}"


@pytest.fixture(scope="module", params=[from_an_install, from_the_wheel, fetched])
def examples(request, tmp_path_factory):
    """Their build folder, configured."""
    folder = tmp_path_factory.mktemp("examples")
    is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    unoptimised = "" if torch.cuda.is_available() else "-Xcicc=-O0"  # what cannot run need not be fast
    settings = [
        request.param(folder),
        f"-DCMAKE_CXX_FLAGS={WARNINGS}",
        f"-DCMAKE_CUDA_FLAGS=-Werror=all-warnings -Xcompiler=-Wall,-Wextra,-Werror {unoptimised}",
        f"-DCMAKE_CUDA_ARCHITECTURES={'90a-real' if is_hopper else '80-virtual'}",  # one is quicker
        "-DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON",  # which would hide the headers' warnings
    ]
    shutil.copytree(ROOT / "cpp" / "examples", folder / "source")
    run_command("cmake", "-S", folder / "source", "-B", folder / "build", *settings)
    return folder / "build"


def test_the_cpu_example(examples):
    run_command("cmake", "--build", examples, "--target", "on_cpu")
    assert_prints_a_draw_from_the_layer(examples / "on_cpu", 2e-4)


@pytest.mark.parametrize("examples", [from_an_install], indirect=True)
def test_the_cuda_example_builds_and_with_a_gpu_runs(examples):
    if not (shutil.which("nvcc") or os.environ.get("CUDACXX")):
        pytest.skip("nvcc is not on the PATH")
    run_command("cmake", "--build", examples, "--target", "on_gpu")
    assert os.access(examples / "on_gpu", os.X_OK)
    if torch.cuda.is_available():
        assert_prints_a_draw_from_the_layer(examples / "on_gpu", 0.06)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_cpu_example_needs_only_a_compiler(compiler, tmp_path):
    source = ROOT / "cpp" / "examples" / "on_cpu.cpp"
    run_command(
        compiler, "-std=c++17", *WARNINGS.split(), f"-I{sk.get_include()}", source, "-o", tmp_path / "program"
    )
    assert_prints_a_draw_from_the_layer(tmp_path / "program", 2e-4)


def test_the_manuals_project(tmp_path):
    (_, project), *_ = code_blocks("cpp.md", "cmake")
    (_, program), _ = code_blocks("cpp.md", "cpp")
    (tmp_path / "CMakeLists.txt").write_text(project)
    (tmp_path / "main.cpp").write_text(program)
    run_command("cmake", "-S", tmp_path, "-B", tmp_path / "build", from_the_wheel(tmp_path))
    run_command("cmake", "--build", tmp_path / "build")
    assert run_command(tmp_path / "build" / "app") == re.findall(r"// prints: (.*)", program)


def test_the_manuals_cuda_function_compiles(tmp_path):
    _, (_, function) = code_blocks("cpp.md", "cpp")
    (tmp_path / "function.cu").write_text(function)
    flags = ["-std=c++17", "-arch=compute_80", "-Werror=all-warnings", f"-I{sk.get_include()}"]
    run_command("nvcc", *flags, "--ptx", tmp_path / "function.cu", "-o", tmp_path / "function.ptx")
    assert "conv" in (tmp_path / "function.ptx").read_text()
