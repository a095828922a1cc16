"""Stand-ins for flash-attn, causal-conv1d, mamba-ssm and flash-linear-attention, for PyTorch tensors.

Each has the original's signatures, layouts and import paths, and runs on the CPU too.
"""

from surekern.compat import causal_conv1d, fla, flash_attn, mamba_ssm
from surekern.compat._install import take_name as _take_name

__all__ = ["causal_conv1d", "fla", "flash_attn", "install", "mamba_ssm"]

_DISTRIBUTIONS = {
    flash_attn: "flash-attn",
    causal_conv1d: "causal-conv1d",
    mamba_ssm: "mamba-ssm",
    fla: "flash-linear-attention",
}


def install() -> list[str]:
    """Make `import flash_attn`, `causal_conv1d`, `mamba_ssm` and `fla` give the stand-ins, in this process.

    Call it before importing code that uses them, transformers included. A package that is really installed
    is left alone.

    Returns:
        The names that now give a stand-in.

    Examples:
        >>> surekern.compat.install()
        ['flash_attn', 'causal_conv1d', 'mamba_ssm', 'fla']
    """
    names = (_take_name(package, distribution) for package, distribution in _DISTRIBUTIONS.items())
    return [name for name in names if name]
