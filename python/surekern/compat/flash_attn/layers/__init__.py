from surekern.compat.flash_attn.layers import rotary

__all__ = ["rotary"]
