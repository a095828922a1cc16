"""The parts of `surekern.distributed`."""
