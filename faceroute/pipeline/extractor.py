"""Extract a probe from a photo: detect the face, measure its quality, and apply the treatments that it needs."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from faceroute import parts
from faceroute.arrays import Array
from faceroute.bundle.model import Bundle
from faceroute.errors import InvalidBundle
from faceroute.faces.detection import Detector
from faceroute.faces.face import Face
from faceroute.faces.locate import locate_all_faces
from faceroute.faces.photo import Photo
from faceroute.faces.treatments import Treatment
from faceroute.pipeline.probe import FeatureModels, Probe
from faceroute.quality.estimator import DEFAULT_ESTIMATOR, load_estimator
from faceroute.quality.gate import MULTIPLE_FACES, NO_FACE, Gate
from faceroute.quality.measures import load_shipped_pose_model, measure_quality
from faceroute.quality.plugins import Measure, get_measure_names, run_measure_plugin
from faceroute.quality.reasons import Reason
from faceroute.quality.vector import Quality, build_quality
from faceroute.recognizers.contracts import Descriptor, View
from faceroute.selector.treatments import ExpectedGainPolicy

#: A treatment is applied only if it raises the quality score by this much, which exceeds the estimator's noise.
MIN_TREATMENT_GAIN = 0.015
#: After a gain of this size, a treatment's remaining candidates are skipped.
DECISIVE_GAIN = 0.1
MAX_TREATMENT_TRIALS = 12
#: A filter also hides the evidence of a degradation, so the estimator overrates its gain. Up to this much of the gain
#: is discounted. Otherwise two impostors who were degraded and filtered alike would match too often.
MAX_FILTER_DISCOUNT = 0.1


@dataclass(frozen=True)
class ExtractorConfig:
    """Everything that determines an extractor. It is picklable, so another process can build the same extractor."""

    detector_name: str
    #: The views whose descriptors are loaded.
    views: Sequence[View] = ()
    #: The linear map from landmarks to yaw and pitch. None selects the one that ships for the detector.
    pose_model: Array | None = None
    #: The quality measures that plugins add.
    measure_specs: Sequence[parts.Spec] = ()
    gate: Gate = Gate()  # noqa: RUF009 (it is immutable)
    #: None disables treatments.
    treatment_policy: ExpectedGainPolicy | None = None
    quality_estimator: str = DEFAULT_ESTIMATOR
    #: The fingerprint of the bundle that the extractor belongs to. It is empty during training.
    fingerprint: str = ""
    embedding_view: View | None = None


class Extractor:
    """Extracts probes. It holds every model that reads pixels, and threads may share one."""

    def __init__(self, config: ExtractorConfig) -> None:
        self.config = config
        self.fingerprint = config.fingerprint
        self.detector_name = config.detector_name
        self.gate = config.gate
        self.treatment_policy = config.treatment_policy
        self.pose_model = (
            load_shipped_pose_model(config.detector_name) if config.pose_model is None else config.pose_model
        )
        self.measure_specs = list(config.measure_specs)
        #: The column names of the quality vector.
        self.measures = get_measure_names(config.measure_specs)
        self._measure_plugins: list[Measure] = [parts.build("measures", spec) for spec in config.measure_specs]
        self.detector: Detector = parts.build("detectors", {"part": config.detector_name})
        self.quality_estimator = load_estimator(config.quality_estimator)
        treatment_specs = config.treatment_policy.specs if config.treatment_policy else ()
        self.treatments: dict[str, Treatment] = {
            spec["part"]: parts.build("treatments", spec) for spec in treatment_specs
        }
        descriptor_keys = sorted({view.descriptor for view in config.views})
        self.descriptors: dict[str, Descriptor] = {
            key: parts.build("descriptors", json.loads(key)) for key in descriptor_keys
        }
        self._feature_models = FeatureModels(self.detector, self.descriptors, config.embedding_view)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        """Load the models that `bundle` names. Raises `InvalidBundle` if their files differ from those in training."""
        config = ExtractorConfig(
            detector_name=bundle.config["detector"],
            views=bundle.all_views,
            pose_model=bundle.pose_model,
            measure_specs=bundle.config.get("measures", ()),
            gate=bundle.gate,
            treatment_policy=bundle.treatment_policy,
            quality_estimator=bundle.quality_estimator,
            fingerprint=bundle.fingerprint,
            embedding_view=bundle.embedding_view,
        )
        extractor = cls(config)
        if extractor.models != bundle.models:
            raise InvalidBundle("the bundle was trained with other model files than those installed; train it again")
        return extractor

    @property
    def quality_models(self) -> list[str]:
        """The SHA-256 of each model file that detection, quality estimation and the treatments run."""
        components = [self.detector, self.quality_estimator, *self._measure_plugins, *self.treatments.values()]
        return [digest for component in components for digest in component.models]  # type: ignore[attr-defined]

    @property
    def models(self) -> list[str]:
        """The sorted SHA-256 digests of all model files that the extractor runs."""
        descriptor_models = [digest for descriptor in self.descriptors.values() for digest in descriptor.models]
        return sorted({*self.quality_models, *descriptor_models})

    def replace_policy(self, policy: ExpectedGainPolicy | None) -> "Extractor":
        """Build an extractor that differs only in its treatment policy."""
        return Extractor(replace(self.config, treatment_policy=policy))

    def create_probe(self, face: Face | None, quality: Quality | None, reasons: tuple[Reason, ...]) -> Probe:
        """Return a probe of this extractor with the given face, quality and retake reasons."""
        return Probe(self.fingerprint, self.detector_name, self._feature_models, face, quality, reasons)

    def extract_probe(self, photo: Photo) -> Probe:
        """Detect the subject's face in `photo`, measure it and treat it. No reference is read, so it is one attempt."""
        return self._run_treatment_loop(self.extract_untreated_probe(photo), photo, same_face=False)

    def extract_untreated_probe(self, photo: Photo) -> Probe:
        """Detect the subject's face in `photo` and measure it, with no treatment."""
        face = Face.found(photo, self.detector)
        return self.measure_face(face) if face else self.create_probe(None, None, (NO_FACE,))

    def extract_all_probes(self, photo: Photo, sizes: Sequence[int], max_count: int) -> list[Probe]:
        """Return an untreated probe for each of the largest faces, from detection passes of the given pixel sizes."""
        detections = locate_all_faces(photo, self.detector, sizes)[:max_count]
        return [self.measure_face(Face.from_detection(photo, detection)) for detection in detections]

    def apply_treatments(self, probe: Probe) -> Probe:
        """Apply the treatments that the quality of `probe` calls for. None of them may switch to another face."""
        assert probe.face
        return self._run_treatment_loop(probe, probe.face.photo, same_face=True)

    def convert_probe(self, probe: Probe) -> Probe:
        """Extract again the face that another extractor detected for `probe`, which must have one."""
        assert probe.face
        face = Face.from_detection(
            probe.face.photo.original, probe.face.detection, competing_faces=probe.face.competing_faces
        )
        converted = self.apply_treatments(self.measure_face(face.redetected(self.detector)))
        return replace(converted, other_frames=probe.other_frames)

    def measure_face(self, face: Face) -> Probe:
        """Measure `face`, and return its probe with the quality gate applied."""
        return self._apply_gate(face, self.measure_quality(face))

    def measure_quality(self, face: Face) -> Quality:
        """Return the built-in quality measures of `face`, followed by those of plugins."""
        recognisability, tilt = self.quality_estimator.estimate_quality(face)
        quality = measure_quality(face, self.pose_model, recognisability, tilt)
        for plugin in self._measure_plugins:
            quality = build_quality(vars(quality) | run_measure_plugin(plugin, face))
        return quality

    def apply_treatment(self, name: str, photo: Photo, probe: Probe, same_face: bool = False) -> Probe:
        """Return the best of `probe` and the candidates that the treatment `name` derives from it.

        With `same_face`, candidates at another position in `photo` are ignored.
        """
        best = probe
        sufficient_score = max(self.gate.clear_recognisability, probe.quality_score + DECISIVE_GAIN)
        for face in self.treatments[name].treat(_get_photo(probe, photo), probe.face, probe.quality, self.detector):
            if same_face and probe.face:
                if math.dist(face.detection.centre, probe.face.detection.centre) > probe.face.detection.size / 2:
                    continue
                face = replace(face, competing_faces=face.competing_faces if probe.face.competing_faces else ())
            candidate = self.measure_face(face)
            if candidate.quality_score > best.quality_score:
                best = candidate
            if best.quality_score >= sufficient_score:
                break
        return best

    def _apply_gate(self, face: Face, quality: Quality) -> Probe:
        reasons = self.gate.get_retake_reasons(quality)
        if face.competing_faces:
            reasons = (MULTIPLE_FACES, *reasons)
        return self.create_probe(face, quality, reasons)

    def _run_treatment_loop(self, best: Probe, photo: Photo, same_face: bool) -> Probe:
        """Try treatments in the order that the policy chooses, and keep each one that raises the quality score."""
        policy = self.treatment_policy
        applied: list[str] = []
        attempted: list[str] = []
        allowed = set(self.treatments)
        filter_gain = 0.0
        while policy and best.quality_score < policy.sufficient_quality_score and len(attempted) < MAX_TREATMENT_TRIALS:
            is_last_resort = best.quality_score < self.gate.trusted_recognisability
            name = policy.select_treatment(best.treatment_inputs, allowed, is_last_resort)
            if name is None:
                break
            attempted.append(name)
            allowed.remove(name)
            candidate = self.apply_treatment(name, photo, best, same_face)
            if not candidate.quality_score >= best.quality_score + MIN_TREATMENT_GAIN:
                continue
            assert candidate.face
            applied.append(name)
            # A treatment that failed earlier may help the improved face. A filter is never applied twice.
            allowed |= set(attempted) - set(applied)
            if candidate.face.photo is _get_photo(best, photo):
                allowed.add(name)
            else:
                filter_gain += candidate.recognisability - best.recognisability
            best = candidate

        if best.face and best.quality and filter_gain > 0:
            recognisability = best.recognisability - min(MAX_FILTER_DISCOUNT, filter_gain)
            best = self._apply_gate(best.face, replace(best.quality, recognisability=recognisability))
        if not attempted and not best.retake_reasons:
            return best
        reasons = best.retake_reasons
        if MULTIPLE_FACES not in reasons:
            reasons = best.adapt_advice(*reasons)
        return replace(
            best,
            retake_reasons=reasons,
            treatments=tuple(dict.fromkeys(applied)),
            attempted_treatments=tuple(attempted),
        )


def _get_photo(probe: Probe, default: Photo) -> Photo:
    """Return the possibly filtered photo that the probe's face lies in, or `default` if it has no face."""
    return probe.face.photo if probe.face else default
