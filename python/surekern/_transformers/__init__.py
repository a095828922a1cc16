"""The parts of `surekern.transformers.patch`, one for each family."""

# Registers the attention, also for a patched model that is unpickled.
from surekern._transformers import attention as attention
