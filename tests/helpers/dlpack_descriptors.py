"""DLPack descriptors filled in by hand, for what PyTorch never exports: negative strides, and lies."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import torch

CPU, CUDA = 1, 2
_TYPE_CODES = {torch.uint8: 1, torch.bfloat16: 4, torch.bool: 6, torch.float8_e4m3fn: 10}
_CAPSULE_NAME = b"dltensor_versioned"  # a capsule keeps the pointer
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Descriptor(ctypes.Structure):
    """A DLManagedTensorVersioned that exports itself. It owns no memory."""

    _fields_ = (
        *[(name, c_uint32) for name in ("major", "minor")],
        *[(name, c_void_p) for name in ("manager", "deleter")],
        ("flags", c_uint64),
        ("data", c_void_p),
        *[(name, c_int32) for name in ("device_type", "device_id", "rank")],
        *[(name, c_uint8) for name in ("type_code", "bits")],
        ("lanes", c_uint16),
        *[(name, POINTER(c_int64)) for name in ("sizes", "strides")],
        ("byte_offset", c_uint64),
    )

    def __dlpack__(self, **_):
        return _new_capsule(ctypes.addressof(self), _CAPSULE_NAME, None)

    def __dlpack_device__(self):
        return self.device_type, self.device_id


def int64s(values):
    return (c_int64 * len(values))(*values)


def describe(tensor, **changes):
    """The tensor's descriptor, with these fields changed."""
    fields = {
        "major": 1,
        "data": tensor.data_ptr(),
        "device_type": CUDA if tensor.is_cuda else CPU,
        "device_id": tensor.device.index or 0,
        "rank": tensor.ndim,
        "type_code": _TYPE_CODES.get(tensor.dtype, 2 * tensor.is_floating_point()),
        "bits": 8 * tensor.element_size(),
        "lanes": 1,
        "sizes": int64s(tensor.shape),
        "strides": int64s(tensor.stride()),
    }
    return Descriptor(**fields | changes)
