"""Attention, and the masks that a model makes for it."""
