from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Doubles: TypeAlias = NDArray[np.float64]


def doubles(values: Any) -> Doubles:
    return np.asarray(values).astype(np.float64)
