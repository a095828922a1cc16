"""Runs every family from an installation that has NumPy and no other array library.

Usage: python check_install.py (cuda|cpu-only) [instruction set]
"""

import sys
from importlib.util import find_spec

import numpy as np

import surekern as sk

assert not any(find_spec(name) for name in ("torch", "jax", "cupy"))
assert bool(sk.info()["cuda_architectures"]) == (sys.argv[1] == "cuda")
assert sys.argv[2:] in ([], [sk.info()["instruction_set"]])

random = np.random.default_rng(0)
for dtype, tolerance in [(np.float32, 1e-5), (np.float16, 2e-3)]:
    x, taps = random.normal(size=(2, 40, 4, 50)).astype(dtype), random.normal(size=(40, 4)).astype(dtype)
    calls = {
        "add_layer_norm": ((x, x[::-1]), {}),
        "rope": ((x, x, np.cos(taps), np.sin(taps)), {}),
        "gated_activation": ((x, x[::-1]), {"activation": "gelu"}),
        "causal_conv1d": ((x[:, :, 0], taps), {"activation": "silu"}),
        "filtered_probs": ((x,), {"top_k": 20, "top_p": 0.9}),
        "sample": ((x,), {"temperature": 0}),
        "selective_scan": ((x, abs(x[..., 0]) / 4, -abs(taps[0]), x / 8, x / 8), {}),
        "gated_delta_rule": ((x, x, x, None, abs(x[..., 0]) / 4), {"l2_norm": True}),
        "attention": ((x, x, x), {"causal": True}),
        "varlen_attention": ((x[0], x[0], x[0], [0, 15, 40]), {"window": (7, 2), "softcap": 3.0}),
    }
    for name, (args, options) in calls.items():
        actual, expected = (getattr(library, name)(*args, **options) for library in (sk, sk.reference))
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=name)

sk.set_num_threads(3)
x = random.normal(size=(256, 1000)).astype(np.float32)
np.testing.assert_allclose(sk.rms_norm(x), sk.reference.rms_norm(x), rtol=1e-5)
# A C++ exception passes from our module through nanobind's.
np.testing.assert_raises_regex(ValueError, "weight has shape", sk.rms_norm, x, x[0, :3])
print("Every family is right in", sk.info())
