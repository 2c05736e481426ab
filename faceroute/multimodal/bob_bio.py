"""faceroute as the algorithm of a bob.bio pipeline. Only this module needs bob.bio.base."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from bob.bio.base.pipelines import BioAlgorithm, PipelineSimple  # type: ignore[import-not-found]
from bob.pipelines import wrap  # type: ignore[import-not-found]
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from faceroute.arrays import Array
from faceroute.errors import NoUsableFace
from faceroute.multimodal.face import face_modality
from faceroute.pipeline.probe import Probe

# The cache is outside `FaceAlgorithm`, because bob pickles the algorithm for its workers.
_get_modality = cache(face_modality)


class FaceAlgorithm(BioAlgorithm):  # type: ignore[misc]
    """A bob `BioAlgorithm` whose features are unprocessed photos and whose scores are base-10 LLRs.

    `bundle` is a bundle's name or directory, and `full_strength` is as in `FaceModality.compare`.
    `probes_score_fusion` is bob's rule for combining the scores of a probe's photos. A failure to acquire or to enrol
    scores NaN.
    """

    def __init__(self, bundle: str = "default", full_strength: bool = True, probes_score_fusion: Any = "max") -> None:
        super().__init__(probes_score_fusion=probes_score_fusion)
        self.bundle = bundle
        self.full_strength = full_strength

    def create_templates(self, list_of_feature_sets: Sequence[Sequence[Any]], enroll: bool) -> list[Any]:
        """Return a template for each set of photos in `list_of_feature_sets`.

        Unless `enroll` is set, a template is the list of photos, so that only the routes that run extract features.
        """
        if enroll:
            return [self._create_reference(photos) for photos in list_of_feature_sets]
        return [list(photos) for photos in list_of_feature_sets]

    def compare(self, enroll_templates: Sequence[Array], probe_templates: Sequence[Sequence[Any]]) -> Array:
        """Return the LLRs, with a row for each of `enroll_templates` and a column for each of `probe_templates`."""
        modality = _get_modality(self.bundle)
        templates = [template.tobytes() for template in enroll_templates]
        scores = np.full((len(templates), len(probe_templates)), np.nan)
        for column, photos in enumerate(probe_templates):
            probes = [probe for probe in self._extract_probes(photos) if not probe.reasons]
            for row, template in enumerate(templates):
                if template and probes:
                    llrs = [modality.compare(probe, template, full_strength=self.full_strength).llr for probe in probes]
                    scores[row, column] = self.fuse_probe_scores(np.array(llrs), 0)
        return scores

    def _create_reference(self, photos: Sequence[Any]) -> Array:
        """Return the template as a uint8 array, as bob's checkpoints require. It is empty if no photo is usable."""
        try:
            return np.frombuffer(_get_modality(self.bundle).template(self._extract_probes(photos)), np.uint8)
        except NoUsableFace:
            return np.empty(0, np.uint8)

    def _extract_probes(self, photos: Sequence[Any]) -> list[Probe]:
        return [_get_modality(self.bundle).verifier.probe(_convert_bob_image(photo), "a sample") for photo in photos]


def face_pipeline(bundle: str = "default", full_strength: bool = True) -> PipelineSimple:
    """Return a bob pipeline that passes a database's photos unchanged to `FaceAlgorithm(bundle, full_strength)`."""
    identity_transformer = wrap(["sample"], FunctionTransformer(list))
    return PipelineSimple(make_pipeline(identity_transformer), FaceAlgorithm(bundle, full_strength))


def _convert_bob_image(photo: Any) -> Any:
    """Convert a channels-first array, or the floats from 0 to 255 of bob's preprocessors, to channels-last uint8.

    Floats from 0 to 1 are not converted, so that the decoder rejects them.
    """
    if not isinstance(photo, np.ndarray):
        return photo
    if photo.ndim == 3 and len(photo) == 3:
        photo = np.moveaxis(photo, 0, 2)
    elif photo.ndim == 3 and len(photo) == 1:
        photo = photo[0]
    if photo.dtype.kind == "f" and not 0 < photo.max(initial=0) <= 1:
        photo = photo.clip(0, 255).round().astype(np.uint8)
    return np.ascontiguousarray(photo)
