"""The messages between an edge device and the server: a packet of features instead of a photo, and the response.

docs/reference/formats.md specifies the packet's layout.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, NonNegativeInt, StrictBool, ValidationError

from faceroute.arrays import Array
from faceroute.edge.bundle import DoorBundle, Feature, get_transmitted_views
from faceroute.errors import FeaturesNeeded, InvalidFeatures, LivenessRequired, WrongBundle
from faceroute.pipeline.extractor import Extractor
from faceroute.pipeline.probe import RemoteProbe
from faceroute.quality.liveness import NOT_LIVE
from faceroute.quality.vector import Quality, build_quality
from faceroute.recognizers.contracts import View
from faceroute.recognizers.route import Route

MAX_HEADER_BYTES = 2048
QUALITY_DTYPE = np.dtype("<f8")
#: The type of a feature's values if it is not quantized, and of its scale if it is.
FEATURE_DTYPE = np.dtype("<f4")
#: No measure or descriptor value approaches this magnitude, and its square does not overflow a float32.
MAX_MAGNITUDE = 1e9
#: How far the norm of a normalized feature may differ from one.
NORM_TOLERANCE = 0.1
#: How far a measure may lie outside its range.
RANGE_TOLERANCE = 1e-6
#: The minimum and the maximum of each built-in measure.
QUALITY_RANGES = {
    "pose": (0, 90),
    "recognisability": (0, 1),
    "tilt": (0, 180),
    "roll": (-180, 180),
    **dict.fromkeys(("yaw", "pitch"), (-90, 90)),
    **dict.fromkeys(("entropy", "difference_entropy"), (0, 8)),
    **dict.fromkeys(("contrast", "exposure", "clipping", "evenness", "saturation", "coverage", "confidence"), (0, 1)),
    **dict.fromkeys(("sharpness", "noise", "eye_distance", "face_size", "clutter", "blocking"), (0, MAX_MAGNITUDE)),
}


class Header(BaseModel, extra="forbid"):
    """A packet's first line. The field names are transmitted, and must not change. `Packet` describes the flags."""

    #: The fingerprint of the bundle that the device used.
    bundle: str
    live: StrictBool
    treatments: tuple[str, ...] = ()
    spoofed: StrictBool = False
    #: For each feature in the packet, its index in `DoorBundle.features` and its size in bytes.
    features: list[tuple[NonNegativeInt, NonNegativeInt]]


@dataclass(frozen=True)
class Packet:
    """A probe's quality and some of its features. All fields are transmitted, so their encoding must not change."""

    quality: Quality
    #: Whether the frame passed a liveness check.
    live: bool
    #: The vectors, by their index in `DoorBundle.features`.
    features: Mapping[int, Array]
    #: The names of the treatments that the device applied, for the ledger.
    treatments: tuple[str, ...] = ()
    #: Whether the frame failed a liveness check. The server then records a failed attempt, and scores nothing.
    spoofed: bool = False

    def to_bytes(self, bundle: DoorBundle) -> bytes:
        """Return the header line, the quality vector and the features, encoded as `bundle` specifies."""
        payloads = {index: _encode_feature(bundle.features[index], vector) for index, vector in self.features.items()}
        header = Header(
            bundle=bundle.fingerprint,
            live=self.live,
            treatments=self.treatments,
            spoofed=self.spoofed,
            features=[(index, len(payload)) for index, payload in payloads.items()],
        )
        header_line = header.model_dump_json(exclude_defaults=True).encode()
        quality_payload = self.quality.to_vector().astype(QUALITY_DTYPE).tobytes()
        return b"".join([header_line, b"\n", quality_payload, *payloads.values()])

    @classmethod
    def from_bytes(cls, content: bytes, bundle: DoorBundle) -> Self:
        """Parse the untrusted `content`.

        Raise `WrongBundle` if it was made for another bundle than `bundle`, and `InvalidFeatures` if it is malformed or
        a value is out of range.
        """
        header_line = content[:MAX_HEADER_BYTES].partition(b"\n")[0]
        header = _parse_header(header_line, bundle)
        quality_start = len(header_line) + 1
        quality_end = quality_start + QUALITY_DTYPE.itemsize * len(bundle.measures)
        expected_size = quality_end + sum(size for _, size in header.features)
        if len(content) != expected_size:
            raise InvalidFeatures(f"the packet has {len(content):,} bytes, but its header declares {expected_size:,}")

        quality = _decode_quality(bundle.measures, content[quality_start:quality_end])
        features = {}
        offset = quality_end
        for index, size in header.features:
            features[index] = _decode_feature(index, bundle.features[index], content[offset : offset + size])
            offset += size
        if not set(header.treatments) <= {spec["part"] for spec in bundle.treatments}:
            raise InvalidFeatures("the header's treatments include one that the bundle does not have")
        return cls(quality, header.live, features, tuple(dict.fromkeys(header.treatments)), header.spoofed)


def _parse_header(line: bytes, bundle: DoorBundle) -> Header:
    """Return the header in `line`, after validating its fingerprint and its feature indices against `bundle`."""
    try:
        header = Header.model_validate_json(line)
    except ValidationError:
        raise InvalidFeatures("a packet must start with a line of JSON that has bundle, live and features") from None
    if header.bundle != bundle.fingerprint:
        raise WrongBundle(f"the server now uses the bundle {bundle.fingerprint}; fetch it and send new features")
    indices = {index for index, _ in header.features}
    if len(indices) < len(header.features):
        raise InvalidFeatures("the header must list each feature index at most once")
    if max(indices, default=0) >= len(bundle.features):
        raise InvalidFeatures(f"a feature index must be less than {len(bundle.features)}, got {max(indices)}")
    return header


def _decode_quality(measure_names: list[str], payload: bytes) -> Quality:
    """Return the quality in `payload`. Raise `InvalidFeatures` if a measure is out of range or NaN."""
    values = dict(zip(measure_names, np.frombuffer(payload, QUALITY_DTYPE).tolist(), strict=True))
    for name, value in values.items():
        minimum, maximum = QUALITY_RANGES.get(name, (-MAX_MAGNITUDE, MAX_MAGNITUDE))
        if not minimum - RANGE_TOLERANCE <= value <= maximum + RANGE_TOLERANCE:
            raise InvalidFeatures(f"{name} must be from {minimum:g} to {maximum:g}, got {value:g}")
    return build_quality(values)


def _encode_feature(feature: Feature, vector: Array) -> bytes:
    """Return `vector` as float32 values or, if `feature` is quantized, as a scale and compressed int8 values."""
    if not feature.step:
        return vector.astype(FEATURE_DTYPE).tobytes()
    nominal_scale = feature.step * np.sqrt(np.mean(vector**2))
    # The largest value must fit an int8: clipping even one peak would move a score more than all the rounding does.
    scale = np.array(max(nominal_scale, np.abs(vector).max() / 127, 1 / MAX_MAGNITUDE), FEATURE_DTYPE)
    quantized = np.round(vector / scale).astype(np.int8)
    compressor = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return scale.tobytes() + compressor.compress(quantized.tobytes()) + compressor.flush()


def _decode_feature(index: int, feature: Feature, payload: bytes) -> Array:
    """Return the float32 vector in `payload`. Raise `InvalidFeatures`, naming `index`, unless it fits `feature`."""
    try:
        if feature.step:
            scale_size = FEATURE_DTYPE.itemsize
            # The output limit stops a decompression bomb, and its one extra byte reveals an overlong vector.
            quantized = zlib.decompressobj().decompress(payload[scale_size:], feature.length + 1)
            vector = np.frombuffer(quantized, np.int8) * np.frombuffer(payload[:scale_size], FEATURE_DTYPE).item()
        else:
            vector = np.frombuffer(payload, FEATURE_DTYPE)
    except (ValueError, zlib.error):
        raise InvalidFeatures(f"feature {index} is corrupt") from None
    if len(vector) != feature.length:
        raise InvalidFeatures(f"feature {index} must have {feature.length} values")
    if not np.abs(vector).max() <= MAX_MAGNITUDE:
        raise InvalidFeatures(f"feature {index} has a value that is not finite, or exceeds {MAX_MAGNITUDE:g}")
    if feature.normalised and abs(np.linalg.norm(vector) - 1) > NORM_TOLERANCE:
        raise InvalidFeatures(f"feature {index} must have a Euclidean norm of one, got {np.linalg.norm(vector):g}")
    return vector.astype(np.float32)


@dataclass(frozen=True, eq=False)
class EdgeProbe(RemoteProbe):
    """A probe made from a packet. Scoring it with a route whose features were not sent raises `FeaturesNeeded`."""

    #: The index of each view in `DoorBundle.features`.
    feature_indices: Mapping[View, int] = field(default_factory=dict, repr=False)
    #: The packet's vectors, by that index.
    sent_features: Mapping[int, Array] = field(default_factory=dict, repr=False)

    @classmethod
    def from_packet(
        cls, extractor: Extractor, edge_bundle: DoorBundle, content: bytes, needs_liveness: bool = False
    ) -> Self:
        """Parse the packet `content` for `edge_bundle`, and apply the quality gate of the server's `extractor`.

        With `needs_liveness`, raise `LivenessRequired` unless the device ran a liveness check. Other errors are those
        of `Packet.from_bytes`.
        """
        packet = Packet.from_bytes(content, edge_bundle)
        if needs_liveness and not (packet.live or packet.spoofed):
            raise LivenessRequired(
                "this server requires liveness and receives no pixels; start the edge device without --no-liveness"
            )
        indices = {feature.view: index for index, feature in enumerate(edge_bundle.features)}
        return cls(
            fingerprint=extractor.fingerprint,
            detector_name=extractor.detector_name,
            models=None,
            face=None,
            quality=packet.quality,
            retake_reasons=(NOT_LIVE,) if packet.spoofed else extractor.gate.get_retake_reasons(packet.quality),
            treatments=packet.treatments,
            missing_features=[] if packet.spoofed else sorted(set(indices.values()) - set(packet.features)),
            feature_indices=indices,
            sent_features=packet.features,
        )

    def _get_route_input(self, route: Route) -> dict[View, Array]:
        """For a route with a flipped crop, the packet holds the mean of both views, which is then used as each."""
        indices = {view.descriptor: self.feature_indices[view] for view in get_transmitted_views(route)}
        if set(indices.values()).intersection(self.missing_features):
            raise FeaturesNeeded(list(indices.values()), inconclusive=bool(self._feature_cache))
        return {view: self.sent_features[indices[view.descriptor]][None] for view in route.views}


EdgeDecision = Literal["match", "no_match", "identified", "unknown", "retake"]


# The class name and the field names are transmitted, and must not change.
@dataclass(frozen=True)
class Answer:
    """The server's response to a packet: a decision without scores, or "more" with the features to add."""

    decision: EdgeDecision | Literal["more"]
    #: The id of the identified subject.
    subject: str | None = None
    #: Why a retake is needed.
    reasons: tuple[str, ...] = ()
    #: The id of the decision in the ledger.
    id: str | None = None
    #: With "more", the indices in `DoorBundle.features` that the next packet must include.
    needs: tuple[int, ...] = ()
    #: True if a route was inconclusive. False if the first route reads `needs`, so a device can send them initially.
    unsure: bool = False
    #: A stable code for each of `reasons`.
    reason_codes: tuple[str, ...] = ()
