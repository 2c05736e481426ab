"""The array type that modules pass to each other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def unit_length(vectors: Array) -> Array:
    """Return `vectors` with each row scaled to a Euclidean norm of one. A zero row stays zero."""
    return vectors / np.sqrt(np.add.reduce(vectors * vectors, axis=-1, keepdims=True) + 1e-20)
