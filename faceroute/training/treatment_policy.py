"""Train the treatment policy: XGBoost predicts the gain in quality score that each treatment gives on a photo."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from faceroute import cluster
from faceroute.arrays import Array
from faceroute.datasets.photos import Sample
from faceroute.errors import InvalidDataset, PhotoTooLarge, UnreadablePhoto
from faceroute.faces.face import Face
from faceroute.faces.photo import Photo
from faceroute.pipeline.extractor import MIN_TREATMENT_GAIN, Extractor
from faceroute.selector.treatments import SUFFICIENT_RECOGNISABILITY, ExpectedGainPolicy
from faceroute.training.augmentation import (
    CALIBRATION_DEGRADATIONS,
    CARD_DEGRADATIONS,
    TREATABLE_DEGRADATIONS,
    degrade_face,
    sample_degradations,
)
from faceroute.training.config import SelectorConfig
from faceroute.training.progress import Progress
from faceroute.training.selector import concatenate_forests, fit_output

MAX_DRAW_COUNT = 4000
DRAWS_PER_PHOTO = 4
MAX_EXAMPLES_PER_DRAW = 3
#: Consecutive draws cycle through these pools. None leaves the photo undegraded.
DEGRADATION_POOLS = (TREATABLE_DEGRADATIONS, TREATABLE_DEGRADATIONS, CARD_DEGRADATIONS, CALIBRATION_DEGRADATIONS, None)
TREE_CONFIG = SelectorConfig(trees=24, depth=4)


def fit_treatment_policy(
    samples: Sequence[Sample], extractor: Extractor, seed: int, progress: Progress
) -> ExpectedGainPolicy:
    """Return a policy for the treatments of `extractor`, trained on photos of `samples` that are degraded with `seed`.

    It uses no subject labels, and reports to `progress`. Raise `InvalidDataset` if the photos give no example.
    """
    assert extractor.treatment_policy
    # Sources are weighted equally, so that the trees cannot rely on the characteristics of one camera.
    source_sizes = Counter(sample.source for sample in samples)
    weights = 1 / np.array([source_sizes[sample.source] for sample in samples])
    draw_count = min(MAX_DRAW_COUNT, DRAWS_PER_PHOTO * len(samples))
    indices = np.random.default_rng(seed).choice(len(samples), draw_count, p=weights / weights.sum())
    draws = enumerate(samples[index].path for index in indices)
    with cluster.map_in_parallel(partial(_generate_examples, extractor, seed), draws) as results:
        tracked_results = progress.track_items(results, draw_count, "Applying treatments")
        examples = np.array(list(chain.from_iterable(tracked_results)), np.float32)
    if not len(examples):
        raise InvalidDataset("no face was found in any photo")
    gains, inputs = np.hsplit(examples, [len(extractor.treatments)])
    forests = [fit_output(inputs, labels, np.ones(len(examples)), TREE_CONFIG, seed) for labels in gains.T]
    return ExpectedGainPolicy(extractor.treatment_policy.specs, concatenate_forests(forests))


def _generate_examples(extractor: Extractor, seed: int, draw: tuple[int, Path]) -> list[Array]:
    """Return an example for the degraded photo, and another after each greedy step that improves it.

    An example is the gain of each treatment, followed by the policy's inputs.
    """
    draw_index, path = draw
    try:
        photo = Photo(path)
    except (UnreadablePhoto, PhotoTooLarge):
        return []
    face = Face.found(photo, extractor.detector)
    if not face:
        return []
    pool = DEGRADATION_POOLS[draw_index % len(DEGRADATION_POOLS)]
    if pool:
        random = np.random.default_rng([seed, draw_index])
        photo = degrade_face(face, sample_degradations(pool, random, max_count=min(2, len(pool))), random)

    probe = extractor.extract_untreated_probe(photo)
    examples: list[Array] = []
    while probe.quality_score < SUFFICIENT_RECOGNISABILITY and len(examples) < MAX_EXAMPLES_PER_DRAW:
        candidates = [extractor.apply_treatment(name, photo, probe) for name in extractor.treatments]
        gains = np.array([candidate.quality_score - probe.quality_score for candidate in candidates])
        labels = np.where(gains >= MIN_TREATMENT_GAIN, gains.clip(max=1), 0)
        examples.append(np.append(labels, probe.treatment_inputs))
        if gains.max() < MIN_TREATMENT_GAIN:
            break
        probe = candidates[gains.argmax()]
    return examples
