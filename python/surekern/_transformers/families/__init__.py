"""What `patch` serves. Each family recognises its modules, and stands in for the functions that they call."""

from surekern._transformers.families import convolution, norms
from surekern._transformers.families.attention import layers, masks

FAMILIES = (norms.FAMILY, convolution.FAMILY, layers.FAMILY, masks.FAMILY)
