"""Builds and runs the C++ programs in this folder against the installed headers."""

from pathlib import Path

import pytest
import torch

import surekern as sk
from helpers.programs import run_command

HERE = Path(__file__).parent
USER_PROGRAM_PRINTS = [
    "rms_norm 2",
    f"rms_norm_backward {sum(range(201))}",
    "layer_norm: weight has shape (3,), but x's last axis is 64",
    f"causal_conv1d {2 * (197 + 198 + 199 + 200)}",
    f"causal_conv1d_backward {2 * (1 + 2 + 3 + 4)}",
    "gated_delta_rule 100",
    "gated_delta_rule_backward 1",
    "sample 77777",
    "sample_slots 77777 at step 1 with top_p 0.25",
    "process_logits 5",
    "top_logprobs 77777",
    "token_logprobs 1",
    "verify_draft 2",
    "rope -2",
    "gated_activation 4000",
    "attention 100.5",
    "varlen_attention 198.5",
    f"varlen_attention_backward {200 // 4}",
    "merge_attention 99.25",
]


@pytest.mark.parametrize("program", sorted(path.name for path in HERE.glob("*_test.cpp")))
def test_what_has_no_python_face(program, tmp_path):
    flags = ["-std=c++17", "-fsanitize=address,undefined", "-fno-sanitize-recover", f"-I{sk.get_include()}"]
    run_command("g++", *flags, HERE / program, "-o", tmp_path / "test")
    assert run_command(tmp_path / "test") == []


COMPILERS = {
    "g++": ["-x", "c++", "-Wall", "-Wextra", "-Wpedantic", "-Werror"],
    "clang++": ["-x", "c++", "-Wall", "-Wextra", "-Wpedantic", "-Werror"],
    "nvcc": ["-x", "cu", "-arch=sm_80", "-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror"],
}
PUBLIC_HEADERS = sorted(path.name for path in Path(sk.get_include(), "surekern").iterdir() if path.is_file())


def compile_unit(compiler, path, text):
    path.write_text(text)
    run_command(
        compiler,
        "-std=c++17",
        *COMPILERS[compiler],
        f"-I{sk.get_include()}",
        "-c",
        path,
        "-o",
        path.with_suffix(".o"),
    )
    return path.with_suffix(".o")


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("header", PUBLIC_HEADERS)
def test_a_public_header_compiles_alone_without_warnings(header, compiler, tmp_path):
    assert compile_unit(compiler, tmp_path / "unit.cpp", f"#include <surekern/{header}>\n").exists()


@pytest.mark.parametrize("compilers", [("g++", "g++"), ("nvcc", "nvcc"), ("g++", "nvcc")], ids="+".join)
def test_two_units_that_include_every_header_link(compilers, tmp_path):
    includes = "".join(f"#include <surekern/{header}>\n" for header in PUBLIC_HEADERS)
    # Both instantiate the same kernels, and refuse the empty arguments before any launch.
    objects = []
    for number, compiler in enumerate(compilers):
        device = "Cuda" if compiler == "nvcc" else "Cpu"
        call = f"!surekern::merge_attention(surekern::MergeAttentionArgs<float>(), surekern::{device}())"
        code = (
            f"bool refuses() {{ return {call}; }}"
            if number
            else f"bool refuses(); int main() {{ return !(refuses() && {call}); }}"
        )
        objects.append(compile_unit(compiler, tmp_path / f"unit{number}.cpp", includes + code + "\n"))
    run_command(compilers[1], *objects, "-o", tmp_path / "program")
    assert run_command(tmp_path / "program") == []


def test_a_program_calls_every_family_on_the_cpu(tmp_path):
    unit = compile_unit("g++", tmp_path / "unit.cpp", (HERE / "user_program.cpp").read_text())
    run_command("g++", unit, "-o", tmp_path / "program")
    assert run_command(tmp_path / "program") == USER_PROGRAM_PRINTS


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("target", ["-arch=sm_80", "-gencode=arch=compute_90a,code=sm_90a"])
def test_a_cuda_program(target, tmp_path):
    """On Hopper, the first target runs the kernels that other GPUs get."""
    if "90a" in target and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    flags = ["-std=c++17", "-x", "cu", target, "-Werror=all-warnings", f"-I{sk.get_include()}"]
    run_command("nvcc", *flags, HERE / "user_program.cpp", "-o", tmp_path / "program")
    assert run_command(tmp_path / "program") == USER_PROGRAM_PRINTS


@pytest.mark.usefixtures("cuda")
def test_a_call_runs_after_the_device_is_reset(tmp_path):
    flags = ["-std=c++17", "-arch=native", f"-I{sk.get_include()}"]
    run_command("nvcc", *flags, HERE / "after_reset.cu", "-o", tmp_path / "program")
    assert run_command(tmp_path / "program") == ["777", "777"]
