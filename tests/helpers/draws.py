"""Whether draws follow a distribution, and filters to try."""

import numpy as np
from scipy import stats

from helpers.arrays import to_numpy

FILTERS = [
    {},
    {"top_p": 0.9},
    {"top_k": 17},
    {"min_p": 0.04},
    {"top_p": 0.6, "temperature": 1.5},
    {"top_k": 30, "top_p": 0.95},
    {"top_k": 400, "top_p": 0.8},
    {"top_k": 25, "min_p": 0.01},
    {"top_p": 0.9, "min_p": 0.02},
    {"top_k": 200, "top_p": 0.85, "min_p": 0.005},
]


def fits(tokens, probs):
    """No draw outside the distribution, and counts that pass Pearson's test."""
    counts = np.bincount(to_numpy(tokens), minlength=len(probs))
    # The test needs a few expected draws in each class, so rare tokens share one.
    classes = np.where(probs * len(tokens) >= 10, np.arange(len(probs)), probs.argmax())
    observed, expected = np.bincount(classes, counts), np.bincount(classes, probs) * len(tokens)
    if counts[probs == 0].any() or (counts[probs * len(tokens) >= 15] == 0).any():
        return False
    return stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-4
