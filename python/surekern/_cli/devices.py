"""Choosing the device that a command runs on."""

import sys

import torch

import surekern
from surekern._cli.errors import CommandError


def choose_device(name: str | None) -> torch.device:
    """By default a GPU, if both surekern and PyTorch can use one."""
    if name is None:
        reason = why_not_gpu(0)
        if reason and torch.cuda.device_count():
            print(f"surekern: using the CPU, because {reason}", file=sys.stderr)
        return choose_device("cpu" if reason else "cuda")
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number.isdecimal() or name == "cuda"):
        raise CommandError(f"--device is {name!r}, but must be cpu, cuda or cuda:N")
    index = int(number or 0)
    if reason := why_not_gpu(index):
        raise CommandError(f"cannot use {name}: {reason}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def why_not_gpu(index: int) -> str | None:
    if not surekern.info()["cuda_architectures"]:
        return "this build of surekern is CPU only; install it again with nvcc on the PATH"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the second from a build of PyTorch without CUDA
        return f"PyTorch cannot start CUDA ({str(error).strip()})"
    if index >= torch.cuda.device_count():
        return f"PyTorch sees {torch.cuda.device_count()} GPUs"
    if torch.cuda.get_device_capability(index) < (8, 0):
        return "surekern needs compute capability 8.0 or later"
    if not surekern.info()["devices"]:
        return "the driver is older than the CUDA toolkit that surekern was built with"
    return None
