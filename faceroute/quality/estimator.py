"""Quality estimators: the networks that predict recognisability and tilt. A bundle names the one that it uses.

Recognisability is the cosine that SFace would give between the photo and an undegraded copy of it. Tilt is the roll
that remains after alignment. A name stands for fixed weights, because a bundle's calibration and selector were fitted
to their output. New weights get a new name in `ESTIMATORS`, so that stored bundles and galleries keep loading.
"""

import math
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np

from faceroute.arrays import Array, unit_length
from faceroute.errors import InvalidConfig
from faceroute.faces import tiny_network
from faceroute.faces.face import Face
from faceroute.runtime.models import validate_checksum

RECOGNISABILITY_WEIGHTS_PATH = Path(__file__).with_name("recognisability.npz")
TILT_WEIGHTS_PATH = Path(__file__).with_name("tilt.npz")
TILT_SHA256 = "93ccf24304a365f4378438b3d22c0fc3582ab234c86e8c86d52986540afcda79"
RECOGNISABILITY_SHA256 = "cccac0b5c2b29684630529c266ce6637a5be46861bd84550ad0d6215c7253d0d"


class QualityEstimator(Protocol):
    """Estimates the quality measures that need a network. Implementations are thread-safe."""

    #: The SHA-256 of each model file that it runs.
    models: ClassVar[tuple[str, ...]]

    def estimate_quality(self, face: Face) -> tuple[float, float]:
        """Return the recognisability of `face`, from 0 to 1, and its tilt in degrees clockwise."""

    def compute_embedding(self, face: Face) -> Array:
        """Return the unit embedding of `face` that estimation computes anyway. Tracking compares faces by it."""


class TinyEstimator:
    """Two perceptrons on the layers of `tiny`, trained without identity labels."""

    models: ClassVar[tuple[str, ...]] = (tiny_network.TINY_SHA256, RECOGNISABILITY_SHA256, TILT_SHA256)

    def __init__(self) -> None:
        self._network = tiny_network.TinyNetwork()
        self._recognisability_head = _Perceptron(RECOGNISABILITY_WEIGHTS_PATH, RECOGNISABILITY_SHA256)
        self._tilt_head = _Perceptron(TILT_WEIGHTS_PATH, TILT_SHA256)

    def estimate_quality(self, face: Face) -> tuple[float, float]:
        """Return the recognisability of `face`, from 0 to 1, and its tilt in degrees clockwise."""
        inputs = build_perceptron_inputs(self._network(face))
        (recognisability,) = self._recognisability_head.predict(inputs)
        cosine, sine = self._tilt_head.predict(inputs)
        return 0.5 + recognisability / 2, math.degrees(math.atan2(sine, cosine))

    def compute_embedding(self, face: Face) -> Array:
        """Return the unit `tiny` embedding of `face`."""
        return unit_length(self._network(face)[: tiny_network.EMBEDDING_LENGTH])


ESTIMATORS: dict[str, type[QualityEstimator]] = {"tiny": TinyEstimator}
#: The estimator of a config that names none.
DEFAULT_ESTIMATOR = "tiny"


def load_estimator(name: str) -> QualityEstimator:
    """Load the quality estimator `name`. Raise `InvalidConfig` if this version has none of that name."""
    if name not in ESTIMATORS:
        raise InvalidConfig(f"quality_estimator must be one of {', '.join(ESTIMATORS)}, got {name!r}")
    return ESTIMATORS[name]()


def build_perceptron_inputs(network_output: Array) -> Array:
    """Return the perceptrons' input for the `network_output` of `TinyNetwork`.

    It includes the embedding's norm, which is lower for a degraded face.
    """
    embedding = network_output[: tiny_network.EMBEDDING_LENGTH]
    activations = network_output[tiny_network.EMBEDDING_LENGTH :]
    norm = math.sqrt(embedding @ embedding) + 1e-9
    return np.concatenate([[math.log(norm)], embedding / norm, np.sqrt(activations)], dtype=np.float32)


class _Perceptron:
    """One hidden layer, with outputs from -1 to 1."""

    def __init__(self, path: Path, sha256: str) -> None:
        with np.load(validate_checksum(path, sha256)) as arrays:
            self._parameters = [arrays[name] for name in ("hidden", "hidden_bias", "output", "output_bias")]

    def predict(self, inputs: Array) -> list[float]:
        hidden_weights, hidden_bias, output_weights, output_bias = self._parameters
        logits = output_weights @ np.maximum(hidden_weights @ inputs + hidden_bias, 0) + output_bias
        return [math.tanh(logit / 2) for logit in logits.tolist()]
