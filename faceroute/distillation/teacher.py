"""The large network that the student imitates, with batched inference."""

from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np

from faceroute.arrays import Array, unit_length
from faceroute.parts import Spec
from faceroute.recognizers.descriptors.arcface import InputFormat
from faceroute.runtime.graphs import prepare_sface
from faceroute.runtime.models import SFACE, Network, resolve_model_path


class Teacher:
    """The network of the descriptor `spec`, which is `sface` or `arcface` as in a config.

    The constructor raises `ModelUnavailable` if the model cannot be loaded.
    """

    def __init__(self, spec: Spec) -> None:
        model = resolve_model_path(spec["file"]).read_bytes() if "file" in spec else prepare_sface(SFACE.read_bytes())
        self._input_format = InputFormat.from_model(
            model, spec.get("file", "SFace"), spec.get("channels", "rgb"), spec.get("values")
        )
        self._network = Network(model)

    def __call__(self, crops: Array) -> Array:
        """Return a float32 unit vector for each of the N x 112 x 112 x 3 uint8 RGB `crops`, using all cores."""
        core_count = joblib.cpu_count()
        batch_count = len(crops) if self._input_format.has_fixed_batch_size else min(core_count, len(crops))
        with ThreadPoolExecutor(core_count) as executor:
            embeddings = np.concatenate(list(executor.map(self._embed_batch, np.array_split(crops, batch_count))))
        return unit_length(embeddings.reshape(len(crops), -1).astype(np.float32))

    def _embed_batch(self, crops: Array) -> Array:
        return self._network(self._input_format.build_batch(crops))
