"""Subclasses of PyTorch's norms, so that whatever picks modules by their class still finds them."""

import torch

from surekern._frameworks.torch_tensors import check_tensor as _check_tensor
from surekern.norm import layer_norm as _layer_norm
from surekern.norm import rms_norm as _rms_norm

__all__ = ["LayerNorm", "RMSNorm"]

_FLOAT32_EPSILON = 2.0**-23
_AUTOCAST_WIDENS_RMS_NORM = torch.__version__ >= "2.12"  # it compares as a version


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `surekern.rms_norm`, with the same arguments, defaults and state dict.

    The input is float16, bfloat16 or float32, and the weight may have another of these types. The result has
    the input's type. Under CUDA's autocast it is float32 where PyTorch's is, which is from PyTorch 2.12 on.

    - `normalized_shape`: the size of the last axis, or the sizes of the last few, to normalise over.
    - `eps`: added to the mean of the squares. None is float32's epsilon, for every type of input.
    - `elementwise_affine`: whether there is a `weight`, which starts as ones.
    - `device`: where the weight is made.
    - `dtype`: the weight's type.

    Examples:
        >>> norm = sk.nn.RMSNorm(4096, eps=1e-6, device="cuda")
        >>> y = norm(x)
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise `x`, whose shape ends in `normalized_shape`."""
        rows = _as_rows("RMSNorm", x, self.normalized_shape, _AUTOCAST_WIDENS_RMS_NORM)
        eps = _FLOAT32_EPSILON if self.eps is None else self.eps
        y: torch.Tensor = _rms_norm(rows, _flat(self.weight), eps=eps)
        return y if y.ndim == x.ndim else y.view(x.shape)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `surekern.layer_norm`, with the same arguments, defaults and state dict.

    The input is float16, bfloat16 or float32, and the parameters may have another of these types. The result
    has the input's type. Under CUDA's autocast it is float32, as PyTorch's is.

    - `normalized_shape`: the size of the last axis, or the sizes of the last few, to normalise over.
    - `eps`: added to the variance. By default 1e-5.
    - `elementwise_affine`: whether there is a `weight`, which starts as ones.
    - `bias`: whether there is also a `bias`, which starts as zeros.
    - `device`: where the parameters are made.
    - `dtype`: the parameters' type.

    Examples:
        >>> norm = sk.nn.LayerNorm(768, device="cuda")
        >>> y = norm(x)
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Normalise `input`, whose shape ends in `normalized_shape`."""
        rows = _as_rows("LayerNorm", input, self.normalized_shape, True)
        y: torch.Tensor = _layer_norm(rows, _flat(self.weight), _flat(self.bias), eps=self.eps)
        return y if y.ndim == input.ndim else y.view(input.shape)


def _as_rows(module: str, x: torch.Tensor, shape: tuple[int, ...], autocast_widens: bool) -> torch.Tensor:
    """With the normalised axes as one."""
    _check_tensor(f"{module}: the input", x)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{module}: the input has shape {tuple(x.shape)}, but must end in the axes {shape}")
    is_narrow = x.dtype in (torch.float16, torch.bfloat16)
    if autocast_widens and is_narrow and x.is_cuda and torch.is_autocast_enabled("cuda"):
        x = x.float()
    return x if len(shape) == 1 else x.flatten(-len(shape))


def _flat(parameter: torch.Tensor | None) -> torch.Tensor | None:
    return parameter if parameter is None or parameter.ndim == 1 else parameter.flatten()
