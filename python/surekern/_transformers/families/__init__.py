"""What `patch` serves. Each family recognises its modules, and stands in for the functions that they call."""

from surekern._transformers.families import convolution, mlp, norms, rope, scans
from surekern._transformers.families.attention import layers, masks
from surekern._transformers.families.batching import manager

FAMILIES = (
    norms.FAMILY,
    convolution.FAMILY,
    scans.FAMILY,
    layers.FAMILY,
    masks.FAMILY,
    rope.FAMILY,
    rope.TABLES,
    mlp.FAMILY,
    manager.FAMILY,
)
