"""The subset of a bundle that tells an edge device which components to run. It holds no enrolled subject's data."""

import math
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, ValidationError

from faceroute import parts
from faceroute.arrays import Array
from faceroute.bundle.files import read_shipped_treatment_forests
from faceroute.bundle.model import Bundle
from faceroute.errors import InvalidBundle, UnsupportedRate
from faceroute.faces.face import create_dummy_face
from faceroute.pipeline.extractor import Extractor, ExtractorConfig
from faceroute.pipeline.probe import Probe
from faceroute.quality.estimator import DEFAULT_ESTIMATOR
from faceroute.quality.gate import Gate
from faceroute.quality.vector import MEASURES
from faceroute.recognizers.contracts import View, format_spec_key
from faceroute.recognizers.route import Route, average_views
from faceroute.selector.model import Forest
from faceroute.selector.treatments import ExpectedGainPolicy

#: Descriptors with long vectors, whose scores were measured to tolerate quantization. A reducer may amplify the
#: smallest values of any other descriptor, so those are sent as float32.
QUANTIZED_DESCRIPTORS = ("pixels", "texture")
#: The quantization step, as a fraction of a vector's root mean square.
QUANTIZATION_STEP = 0.1
#: A mirrored feature is sent with every identification, and in a fusion its quantization moves the score a tenth as
#: much, so its step is larger.
MIRRORED_QUANTIZATION_STEP = 0.2
#: The fraction of the server's rate that each attempt of a transaction uses.
ATTEMPT_FMR_FRACTIONS = (0.7, 0.2, 0.1)


def _validate_spec(spec: parts.Spec) -> parts.Spec:
    if not isinstance(spec.get("part"), str):
        raise ValueError(f'"part" must be a component name, got {spec.get("part")!r}')
    return spec


ValidatedSpec = Annotated[parts.Spec, AfterValidator(_validate_spec)]


# The class name and the field names are transmitted, and must not change.
class Feature(BaseModel):
    """One vector that the server can request from an edge device."""

    descriptor: ValidatedSpec
    mirrored: bool = Field(description="Whether it is averaged over the crop and the flipped crop.")
    length: int
    normalised: bool = Field(description="Whether its Euclidean norm is one.")
    step: float | None = Field(
        gt=0, le=1, description="The quantization step, as a fraction of its root mean square. Null if not quantized."
    )

    @property
    def view(self) -> View:
        return View(format_spec_key(self.descriptor), self.mirrored)

    def compute_vector(self, probe: Probe) -> Array:
        """Return this feature of the usable `probe`, before quantization."""
        unflipped = probe.extract_descriptor(View(self.view.descriptor))
        return average_views(unflipped, probe.extract_descriptor(self.view)) if self.mirrored else unflipped


# The class name and the field names are transmitted, and must not change.
class DoorBundle(BaseModel):
    """An edge device's extraction settings. They identify components by name, so a device runs only installed code."""

    format: Literal[1]
    fingerprint: str = Field(pattern="^[0-9a-f]{16}$")
    detector: str
    quality_estimator: str = DEFAULT_ESTIMATOR
    pose_model: list[tuple[FiniteFloat, FiniteFloat]] = Field(min_length=11, max_length=11)
    gate: Gate
    measure_parts: list[ValidatedSpec] = Field(max_length=64)
    measures: list[str] = Field(description="The columns of the quality vector.")
    treatments: list[ValidatedSpec] = Field(max_length=64)
    treatment_forest: dict[str, list[Any]] | str | None = Field(
        description="The arrays of the forest that selects treatments, or their SHA-256 if a shipped bundle has them."
    )
    features: list[Feature] = Field(min_length=1, max_length=64)
    shares: list[Annotated[float, Field(gt=0, le=1)]] = Field(
        min_length=1, max_length=8, description="The fraction of the server's rate for each attempt of a transaction."
    )
    models: list[str] = Field(description="The SHA-256 of each model file that may run.")

    @classmethod
    def from_bundle(cls, bundle: Bundle, extractor: Extractor, fmr: float | None = None) -> Self:
        """Return the settings of `bundle` and its `extractor`, for a server whose rate is `fmr` or the bundle's."""
        policy = bundle.treatment_policy
        return cls(
            format=1,
            fingerprint=bundle.fingerprint,
            detector=extractor.detector_name,
            quality_estimator=bundle.quality_estimator,
            pose_model=bundle.pose_model.tolist(),
            gate=bundle.gate,
            measure_parts=extractor.measure_specs,
            measures=list(bundle.measures),
            treatments=list(policy.specs) if policy else [],
            treatment_forest=_serialize_forest(policy.forest) if policy and policy.forest else None,
            features=_list_features(bundle, extractor),
            shares=_select_fmr_fractions(bundle, fmr or bundle.fmr),
            models=bundle.models,
        )

    @classmethod
    def from_response(cls, response: Any) -> Self:
        """Parse `response`, the JSON of `GET /v1/edge/bundle`. Raise `InvalidBundle` if it does not fit the schema."""
        try:
            return cls.model_validate(response)
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"]))
            raise InvalidBundle(
                f"the server's bundle is invalid ({location}: {first_error['msg']}); "
                "run the same version of faceroute on the device and the server"
            ) from None

    def build_extractor(self) -> Extractor:
        """Load and warm up the components, and return their extractor.

        Raise `InvalidConfig` if one is not installed, `ModelUnavailable` if a model is missing, and `InvalidBundle` if
        they differ from the server's.
        """
        views = [feature.view for feature in self.features]
        extractor = Extractor(
            ExtractorConfig(
                self.detector,
                views,
                np.array(self.pose_model),
                self.measure_parts,
                self.gate,
                self._build_treatment_policy(),
                self.quality_estimator,
            )
        )
        if not set(extractor.models) <= set(self.models):
            raise InvalidBundle("this device has other model files than the server's bundle was trained with")
        dummy_face = create_dummy_face()
        actual_lengths = [len(extractor.descriptors[view.descriptor].describe(dummy_face)) for view in views]
        expected_lengths = [feature.length for feature in self.features]
        if list(extractor.measures) != self.measures or actual_lengths != expected_lengths:
            raise InvalidBundle(
                "this device's measures or descriptors differ from the server's; "
                "install the same versions of faceroute and its plugins on both"
            )
        return extractor

    def _build_treatment_policy(self) -> ExpectedGainPolicy | None:
        if self.treatment_forest is None:
            return None
        if isinstance(self.treatment_forest, str):
            shipped_forest = read_shipped_treatment_forests().get(self.treatment_forest)
            if shipped_forest is None:
                raise InvalidBundle(
                    f"this device lacks the treatment forest {self.treatment_forest}; "
                    "run the same version of faceroute on the device and the server"
                )
            return ExpectedGainPolicy(self.treatments, shipped_forest)
        try:
            arrays = {}
            for name, values in self.treatment_forest.items():
                arrays[name] = np.array(values, np.intp if name == "columns" else np.float32)
            policy = ExpectedGainPolicy(self.treatments, Forest(**arrays))
            # One prediction detects inconsistent shapes and indices now, instead of during a transaction.
            policy.select_treatment(np.zeros(1 + len(MEASURES), np.float32), (), last_resort=False)
        except (ValueError, TypeError, IndexError) as error:
            raise InvalidBundle(f"the server's treatment_forest is invalid: {error}") from error
        return policy


def get_transmitted_views(route: Route) -> list[View]:
    """Return the features that a device sends for `route`. A mirrored view stands for the mean over both crops."""
    return sorted({View(scorer.descriptor, route.mirrored) for scorer in route.scorers})


def _list_features(bundle: Bundle, extractor: Extractor) -> list[Feature]:
    """Return the features that the routes of `bundle` read. Packets refer to them by their index in this list."""
    specs_by_key = {}
    for route_config in bundle.config["routes"].values():
        if route_config["descriptor"]:
            specs_by_key[format_spec_key(route_config["descriptor"])] = route_config["descriptor"]
    views: set[View] = set()
    for route in bundle.routes.values():
        views.update(get_transmitted_views(route))

    dummy_face = create_dummy_face()
    features = []
    for view in sorted(views):
        spec = specs_by_key[view.descriptor]
        vector = extractor.descriptors[view.descriptor].describe(dummy_face)
        step = None
        if spec["part"] in QUANTIZED_DESCRIPTORS:
            step = MIRRORED_QUANTIZATION_STEP if view.mirrored else QUANTIZATION_STEP
        is_normalized = math.isclose(np.linalg.norm(vector), 1, rel_tol=1e-4)
        features.append(
            Feature(descriptor=spec, mirrored=view.mirrored, length=len(vector), normalised=is_normalized, step=step)
        )
    return features


def _serialize_forest(forest: Forest) -> dict[str, list[Any]] | str:
    """Return the digest of `forest` if a shipped bundle has it, and otherwise its arrays.

    The arrays take as many bytes as fifty transactions, and most bundles use a forest that the device already has.
    """
    if forest.digest in read_shipped_treatment_forests():
        return forest.digest
    return {name: array.tolist() for name, array in vars(forest).items()}


def _select_fmr_fractions(bundle: Bundle, fmr: float) -> list[float]:
    """Return each attempt's fraction of `fmr`. There is one attempt unless the same routes support the smallest."""
    with suppress(UnsupportedRate):
        strictest_cascade = bundle.build_cascade(fmr * min(ATTEMPT_FMR_FRACTIONS))
        if strictest_cascade.plan.routes == bundle.build_cascade(fmr).plan.routes:
            return list(ATTEMPT_FMR_FRACTIONS)
    return [1]
