"""A modality: the keystroke timing of a fixed phrase."""

import math
from collections.abc import Sequence

import numpy as np

from faceroute.multimodal import Comparison

# Standard deviations of the logarithm of an interval. They are assumed, not measured.
WITHIN_SUBJECT_STD = 0.2
BETWEEN_SUBJECT_STD = 0.6


class TypingRhythm:
    """A sample is the `pauses` intervals between consecutive keystrokes, in seconds."""

    cost = 3.0

    def __init__(self, pauses: int = 8) -> None:
        self._interval_count = pauses

    def quality(self, sample: Sequence[float]) -> float | None:
        return None

    def template(self, samples: Sequence[Sequence[float]]) -> bytes:
        complete_samples = [sample for sample in samples if self._is_complete(sample)]
        if not complete_samples:
            raise ValueError(f"no sample has {self._interval_count} positive, finite intervals")
        return np.log(complete_samples).mean(axis=0).astype("<f4").tobytes()

    def compare(self, sample: Sequence[float], template: bytes, *, full_strength: bool = False) -> Comparison:
        if not self._is_complete(sample):
            return Comparison(None, reasons=("type the whole phrase, without corrections",))
        squared_distance = float(np.square(np.log(sample) - np.frombuffer(template, "<f4")).sum())
        log_normalizer = self._interval_count * math.log(BETWEEN_SUBJECT_STD / WITHIN_SUBJECT_STD)
        natural_llr = log_normalizer - squared_distance * (WITHIN_SUBJECT_STD**-2 - BETWEEN_SUBJECT_STD**-2) / 2
        return Comparison(natural_llr / math.log(10))

    def _is_complete(self, sample: Sequence[float]) -> bool:
        return len(sample) == self._interval_count and all(0 < interval < math.inf for interval in sample)
