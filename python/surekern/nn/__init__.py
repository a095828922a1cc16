"""Stand-ins for PyTorch's norm modules and its attention function.

Importing this package also registers surekern's operators with PyTorch, which a saved `torch.export` program
needs before it is loaded.
"""

from surekern._frameworks import torch_operators as _torch_operators  # noqa: F401
from surekern.nn import functional
from surekern.nn.modules import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm", "functional"]
