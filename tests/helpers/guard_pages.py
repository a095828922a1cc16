"""Memory between two unmapped pages, on either device. An allocator's pool would hide a stray access."""

import ctypes
import mmap
import os
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import cache
from types import SimpleNamespace

import torch

_libc = ctypes.CDLL(None)
# A multiple of both devices' pages.
_PAGE = 2 * 2**20


def between_unmapped_pages(size, device, number=0):
    """At least `size` bytes. They are kept for the next call with the same `number`."""
    return _mapping(max(-(-size // _PAGE), 1) * _PAGE, torch.device(device).type, number)


def is_readable(address, device):
    """Asks the system or the driver to read, so that nothing faults."""
    if device == "cuda":
        return _driver().cuMemcpyDtoH_v2(byref(c_int()), c_uint64(address), c_uint64(1)) == 0
    ends = os.pipe()
    written = _libc.write(ends[1], c_void_p(address), c_uint64(1))
    for end in ends:
        os.close(end)
    return written == 1


@cache
def _mapping(size, device, number):
    return _on_gpu(size) if device == "cuda" else _on_cpu(size)


def _on_cpu(size):
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * _PAGE), dtype=torch.uint8)
    for guard in (0, _PAGE + size):
        assert _libc.mprotect(c_void_p(memory.data_ptr() + guard), _PAGE, 0) == 0
    return memory[_PAGE:-_PAGE]


@cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def _on_gpu(size):
    torch.cuda.synchronize()  # gives this thread a context
    driver, zero = _driver(), c_uint64(0)
    pinned, read_write, location = 1, 3, (1, torch.cuda.current_device())
    properties = (c_int * 8)(pinned, 0, *location)  # CUmemAllocationProp
    access = (c_int * 3)(*location, read_write)  # CUmemAccessDesc
    reserved, handle = c_uint64(), c_uint64()
    assert driver.cuMemAddressReserve(byref(reserved), c_uint64(size + 2 * _PAGE), zero, zero, zero) == 0
    start = c_uint64(reserved.value + _PAGE)
    assert driver.cuMemCreate(byref(handle), c_uint64(size), properties, zero) == 0
    assert driver.cuMemMap(start, c_uint64(size), zero, handle, zero) == 0
    assert driver.cuMemSetAccess(start, c_uint64(size), access, c_uint64(1)) == 0
    interface = {"shape": (size,), "typestr": "|u1", "data": (start.value, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
