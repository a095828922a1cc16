"""Choosing the device that a command runs on."""

import torch

import surekern
from surekern._cli.errors import CommandError


def choose_device(name: str | None) -> torch.device:
    """By default a GPU, if both surekern and PyTorch can use one."""
    if name is None:
        return choose_device("cpu" if _why_not_gpu(0) else "cuda")
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number.isdecimal() or name == "cuda"):
        raise CommandError(f"--device is {name!r}, but must be cpu, cuda or cuda:N")
    index = int(number or 0)
    if reason := _why_not_gpu(index):
        raise CommandError(f"cannot use {name}: {reason}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _why_not_gpu(index: int) -> str | None:
    if not surekern.info()["cuda_architectures"]:
        return "this build of surekern is CPU only; install it again with nvcc on the PATH"
    if index >= torch.cuda.device_count():
        return f"PyTorch sees {torch.cuda.device_count()} GPUs"
    if torch.cuda.get_device_capability(index) < (8, 0):
        return "surekern needs compute capability 8.0 or later"
    return None
