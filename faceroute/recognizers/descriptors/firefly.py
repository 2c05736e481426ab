"""Run any descriptor on a face that Kapur's thresholds have reduced to a few grey levels (Lahiri and Roy 2021)."""

import math
from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np

from faceroute import parts
from faceroute.arrays import Array
from faceroute.faces.face import Face
from faceroute.faces.photo import Photo
from faceroute.recognizers.contracts import Descriptor, validate_boolean, validate_integer

FIREFLY_COUNT = 200
ITERATION_COUNT = 90
#: The attraction between two fireflies is exp(-ABSORPTION * distance**2).
ABSORPTION = 50.0
#: The scale of the random steps falls geometrically between these two values.
INITIAL_STEP_SIZE = 0.1
FINAL_STEP_SIZE = 0.005
#: The probability that a random step changes a coordinate.
MUTATION_PROBABILITY = 0.4
LEVY_INDEX = 1.5
#: Mantegna's (1994) scale, with which a quotient of normal variates has the tails of a Lévy distribution.
LEVY_SCALE = (
    math.gamma(1 + LEVY_INDEX)
    * math.sin(math.pi * LEVY_INDEX / 2)
    / (math.gamma((1 + LEVY_INDEX) / 2) * LEVY_INDEX * 2 ** ((LEVY_INDEX - 1) / 2))
) ** (1 / LEVY_INDEX)


class Segmented:
    """Runs `descriptor`, a name or a spec, on the grey crop after segmenting it with `thresholds` thresholds.

    A firefly search finds them, or dynamic programming if `exact` is true. Bundles store the options' names.
    """

    def __init__(self, descriptor: str | parts.Spec = "grey", thresholds: int = 4, exact: bool = False) -> None:
        self._threshold_count = validate_integer("thresholds", thresholds, 1, 16)
        self._is_exact = validate_boolean("exact", exact)
        spec = descriptor if isinstance(descriptor, dict) and "part" in descriptor else {"part": descriptor}
        self._descriptor: Descriptor = parts.build("descriptors", spec)
        self.models = self._descriptor.models

    def describe(self, face: Face) -> Array:
        kapur = Kapur(face.grey)
        if self._is_exact:
            thresholds = kapur.search_exactly(self._threshold_count)
        else:
            thresholds = kapur.search_with_firefly(self._threshold_count)
        grey = kapur.segment_image(thresholds)
        crop = cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)
        # The photo is replaced too, because some descriptors extract their own crop from it.
        return self._descriptor.describe(replace(face, photo=Photo(crop), to_photo=np.eye(2, 3), crop=crop, grey=grey))


class Kapur:
    """Maximum-entropy thresholding of the uint8 image `grey` (Kapur, Sahoo and Wong 1985).

    A threshold is the lowest grey level of a class.
    """

    def __init__(self, grey: Array) -> None:
        self._grey = grey
        histogram = np.bincount(grey.ravel())
        # Only levels that occur are searched. Between them the entropy is constant, and would not guide the search.
        self._levels = np.flatnonzero(histogram)
        counts = histogram[self._levels]
        cumulative_counts = np.r_[0, counts.cumsum()]
        cumulative_log_terms = np.r_[0, (counts * np.log(counts)).cumsum()]
        class_sizes = (cumulative_counts - cumulative_counts[:, None]).clip(min=1)
        class_log_terms = cumulative_log_terms - cumulative_log_terms[:, None]
        # Entry [i, j] is the entropy of the class `self._levels[i:j]`, which is zero if that is empty.
        self._class_entropies = np.triu(np.log(class_sizes) - class_log_terms / class_sizes)

    def compute_entropy(self, thresholds: Array) -> float:
        """Return the sum of the entropies, in nats, of the classes that the ascending `thresholds` define."""
        return float(self._sum_entropies(np.searchsorted(self._levels, thresholds)[None])[0])

    def search_with_firefly(self, threshold_count: int, seed: int = 0) -> Array:
        """Return `threshold_count` nearly optimal thresholds, in ascending order, from a search with this `seed`."""

        def to_level_indices(positions: Array) -> Array:
            return (positions * (len(self._levels) - 1)).round().astype(int)

        def compute_objective(positions: Array) -> Array:
            return self._sum_entropies(to_level_indices(positions))

        return self._levels[to_level_indices(maximize_with_fireflies(compute_objective, threshold_count, seed))]

    def search_exactly(self, threshold_count: int) -> Array:
        """Return the `threshold_count` optimal thresholds, in ascending order.

        It uses dynamic programming: the best partition up to a level extends the best one up to a lower level.
        """
        is_reversed_range = np.tri(len(self._class_entropies), k=-1, dtype=bool)
        class_entropies = np.where(is_reversed_range, -np.inf, self._class_entropies)[:-1]
        best_entropies = class_entropies[0]
        backpointers = []
        for _ in range(threshold_count):
            total_entropies = best_entropies[:-1, None] + class_entropies
            best_entropies = total_entropies.max(axis=0)
            backpointers.append(total_entropies.argmax(axis=0))
        level_indices = [len(self._levels)]
        for class_starts in reversed(backpointers):
            level_indices.insert(0, class_starts[level_indices[0]])
        return self._levels[level_indices[:-1]]

    def segment_image(self, thresholds: Array) -> Array:
        """Return the image with each pixel set to the mean grey level of its class under `thresholds`."""
        labels = np.digitize(self._grey, thresholds)
        class_means = np.bincount(labels.ravel(), self._grey.ravel()) / np.bincount(labels.ravel()).clip(min=1)
        return class_means.round().astype(np.uint8)[labels]

    def _sum_entropies(self, level_indices: Array) -> Array:
        """Return the total entropy for each row of `level_indices`, which holds thresholds as indices of `_levels`."""
        first_entropies = self._class_entropies[0, level_indices[:, 0]]
        inner_entropies = self._class_entropies[level_indices[:, :-1], level_indices[:, 1:]].sum(axis=1)
        last_entropies = self._class_entropies[level_indices[:, -1], -1]
        return first_entropies + inner_entropies + last_entropies


def maximize_with_fireflies(objective: Callable[[Array], Array], dimension_count: int, seed: int = 0) -> Array:
    """Return the best point for `objective` that a firefly search with Lévy flights (Yang 2010) finds.

    The search space is the unit cube in `dimension_count` dimensions, with each point's coordinates in ascending order.
    `objective` takes one point per row and returns their values. `seed` determines the result.
    """
    rng = np.random.default_rng(seed)
    positions = np.sort(rng.random((FIREFLY_COUNT, dimension_count)))
    values = objective(positions)
    numerators, denominators = rng.standard_normal((2, ITERATION_COUNT, *positions.shape))
    # Changing only some coordinates lets a good point correct its one bad coordinate.
    is_mutated = rng.random(numerators.shape) < MUTATION_PROBABILITY
    step_sizes = np.geomspace(INITIAL_STEP_SIZE, FINAL_STEP_SIZE, ITERATION_COUNT)[:, None, None] * is_mutated
    levy_steps = step_sizes * LEVY_SCALE * numerators / np.abs(denominators) ** (1 / LEVY_INDEX)
    # In each iteration, every firefly is attracted by one random partner, if that has a higher value.
    partner_indices = rng.integers(FIREFLY_COUNT, size=(ITERATION_COUNT, FIREFLY_COUNT))
    for levy_step, partners in zip(levy_steps, partner_indices, strict=True):
        offsets = positions[partners] - positions
        attractions = (values[partners] > values) * np.exp(-ABSORPTION * (offsets * offsets).sum(axis=1))
        candidates = np.sort((positions + attractions[:, None] * offsets + levy_step).clip(0, 1))
        candidate_values = objective(candidates)
        is_accepted = candidate_values >= values
        positions[is_accepted] = candidates[is_accepted]
        values[is_accepted] = candidate_values[is_accepted]
    return positions[values.argmax()]
