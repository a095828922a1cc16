"""The benchmarks. Each family's module has `workloads(device)` and the few of `demo(device)`.

Some also have `sweep(device)`: one operation at many sizes.
"""

from types import ModuleType

from surekern._bench import (
    attention,
    backward,
    conv1d,
    decode,
    layer,
    logits,
    model,
    norm,
    scaling,
    scan,
    scan_training,
    stand_ins,
    topp,
)

FAMILIES: dict[str, ModuleType] = {
    "norm": norm,
    "conv1d": conv1d,
    "sampling": topp,
    "logits": logits,
    "layer": layer,
    "attention": attention,
    "decode": decode,
    "scan": scan,
    "backward": backward,
    "scan-training": scan_training,
    "stand-ins": stand_ins,
    "model": model,
    "scaling": scaling,
}
