"""The parts of `surekern.transformers`. `patching` is the mechanism, and `families` what it is used for."""

# Registers the attention, also for a model that is unpickled.
from surekern._transformers.families.attention import by_name as by_name
