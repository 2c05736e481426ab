"""Face verification as one modality of a host application."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from faceroute.datasets.score_source import ScoreSource
from faceroute.errors import InvalidPolicy, PhotoTooLarge, UnreadablePhoto
from faceroute.multimodal.modality import Comparison
from faceroute.pipeline.template import Template
from faceroute.quality.vector import Quality
from faceroute.verifier import PhotoOrProbe, Verifier, load


@dataclass(frozen=True)
class FaceModality:
    """The `Modality` for faces, created as `FaceModality(faceroute.load())`.

    A sample is a photo or a `Probe`. Pass `verifier.probe(photo)` if a sample is used more than once, so that the face
    is detected only once.
    """

    #: The verifier that extracts and compares faces.
    verifier: Verifier
    #: The cost of capturing and comparing one photo, in the unit of the other modalities.
    cost: float = 1.0
    #: The route of a full-strength comparison. The default is the strongest route that has thresholds.
    route: str | None = None
    #: The target FMR of the cascade, for other comparisons. The default is the verifier's.
    cascade_fmr: float | None = None

    def get_source(self, *, full_strength: bool = True) -> ScoreSource:
        """Return the bundle and route of the scores that `compare` gives with this `full_strength`."""
        bundle = self.verifier.bundle
        if not full_strength:
            return ScoreSource(bundle.fingerprint, fmr=self.cascade_fmr or self.verifier.fmr)
        return ScoreSource(bundle.fingerprint, self.route or bundle.strongest_route)

    def bind_source(self, source: ScoreSource) -> "FaceModality":
        """Return a copy that scores with the route, or the cascade's target FMR, of a policy's `source`.

        Raises `InvalidPolicy` if the verifier has another bundle, or if `route` or `cascade_fmr` conflicts.
        """
        fingerprint = self.verifier.bundle.fingerprint
        if source.bundle != fingerprint:
            raise InvalidPolicy(
                f"the policy was fitted on face scores from bundle {source.bundle}, but the verifier has bundle "
                f"{fingerprint}; load that bundle, or repeat `faceroute evaluate --scores` and `faceroute fuse`"
            )
        if self.route not in (None, source.route) or self.cascade_fmr not in (None, source.fmr):
            raise InvalidPolicy(
                f"the policy was fitted on face scores with route={source.route!r} and cascade_fmr={source.fmr!r}, "
                f"but the modality has route={self.route!r} and cascade_fmr={self.cascade_fmr!r}; omit both"
            )
        return replace(self, route=source.route, cascade_fmr=source.fmr)

    def quality(self, sample: PhotoOrProbe) -> float | None:
        """Return the detector's confidence in `sample` times the cosine of the pose angle, from 0 to 1.

        Returns None if the photo is unreadable, is too large or needs a retake.
        """
        try:
            probe = self.verifier.resolve_probe(sample, "the probe")
        except (UnreadablePhoto, PhotoTooLarge):
            return None
        return None if probe.reasons else _compute_quality_score(probe.quality)

    def template(self, samples: Sequence[PhotoOrProbe]) -> bytes:
        """Return `Template.to_bytes` for one subject's `samples`. It is unencrypted, and valid only with this bundle.

        Raises `NoUsableFace` if no sample is usable.
        """
        return self.verifier.template(samples).to_bytes()

    def compare(self, sample: PhotoOrProbe, template: bytes, *, full_strength: bool = False) -> Comparison:
        """Return the LLR of `sample` against `template`: the cascade's, or with `full_strength` that of `route`.

        `llr` is None if the photo is unreadable, is too large or fails the quality gate. Raises `InvalidTemplate` if
        `template` is corrupt.
        """
        reference = Template.from_bytes(template, self.verifier.bundle)
        source = self.get_source(full_strength=full_strength)
        fmr = self._get_supported_fmr(source.route) if source.route else source.fmr
        try:
            result = self.verifier.verify(sample, reference, fmr=fmr, route=source.route)
        except (UnreadablePhoto, PhotoTooLarge) as error:
            return Comparison(None, reasons=(str(error),))
        # An inconclusive comparison is a retake for the verifier, but its LLR is still evidence for fusion.
        if result.steps:
            return Comparison(result.steps[-1].llr, _compute_quality_score(result.quality))
        return Comparison(None, reasons=result.reasons)

    def _get_supported_fmr(self, route: str) -> float:
        """Return the verifier's FMR, or the route's strictest if it has no threshold for that.

        A route's LLR is independent of the FMR, and the policy sets its own thresholds on it.
        """
        thresholds = self.verifier.bundle.thresholds.get(route)
        if thresholds and self.verifier.fmr < thresholds.strictest_rate < 1:
            return thresholds.strictest_rate
        return self.verifier.fmr


def face_modality(bundle: str | None = None, cost: float = 1.0) -> FaceModality:
    """Return a `FaceModality` with `cost` for `faceroute.load(bundle)`. This is the entry point `face`."""
    return FaceModality(load(bundle), cost)


def _compute_quality_score(quality: Quality | None) -> float | None:
    if quality is None:
        return None
    return quality.confidence * math.cos(math.radians(quality.pose))
