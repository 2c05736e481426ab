"""The treatment policy, which selects the next treatment to try on a photo from its quality alone."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from faceroute import parts
from faceroute.arrays import Array
from faceroute.quality.vector import RECOGNISABILITY_COLUMN
from faceroute.selector.model import Forest

#: The error rate grows with about the square of the deficit in the quality score. So a treatment is tried only if its
#: expected gain times that deficit reaches this value.
MIN_EXPECTED_BENEFIT = 0.002
SUFFICIENT_RECOGNISABILITY = 0.94
#: Subtracted from a probe's quality score if the photo has a competing face.
MULTIPLE_FACES_PENALTY = 0.2


@dataclass(frozen=True)
class ExpectedGainPolicy:
    """Selects the treatment with the largest expected gain. Without a `forest`, it selects every one in turn."""

    specs: Sequence[parts.Spec]
    #: One output for each treatment: its expected gain in the probe's quality score.
    forest: Forest | None

    @cached_property
    def names(self) -> list[str]:
        return [spec["part"] for spec in self.specs]

    @cached_property
    def identity(self) -> object:
        """A value whose `repr` differs between policies that would select differently. It is part of cache keys."""
        return self.specs, self.forest and self.forest.digest

    @property
    def sufficient_quality_score(self) -> float:
        """The quality score from which no treatment is tried."""
        return SUFFICIENT_RECOGNISABILITY if self.forest else math.inf

    def select_treatment(self, inputs: Array, allowed: Collection[str], last_resort: bool) -> str | None:
        """Return the best of the `allowed` treatments for a probe's `treatment_inputs`, or None if none is worthwhile.

        `last_resort` means that a retake is likely, which costs more than any trial.
        """
        gains = self.forest.predict_probabilities(inputs[None])[0].tolist() if self.forest else [1.0] * len(self.names)
        deficit = 1 - inputs[1 + RECOGNISABILITY_COLUMN] + MULTIPLE_FACES_PENALTY * inputs[0]
        min_gain = 0 if last_resort else MIN_EXPECTED_BENEFIT / max(deficit, 1e-6)
        candidates = {
            name: gain for name, gain in zip(self.names, gains, strict=True) if gain >= min_gain and name in allowed
        }
        return max(candidates, key=candidates.__getitem__, default=None)
