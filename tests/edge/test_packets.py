"""How the server handles a device's feature packets, and how a device handles the server's edge bundle."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import get_photo_path, list_decisions

import faceroute
from faceroute import Caller, errors, parts
from faceroute.arrays import unit_length
from faceroute.edge.bundle import DoorBundle
from faceroute.edge.packet import EdgeProbe, Packet
from faceroute.faces.photo import Photo
from faceroute.gallery.verification import MAX_REQUESTS_PER_SUBJECT
from faceroute.pipeline.extractor import Extractor

EDGE_CALLER = Caller("device", "edge", False)
REFERENCE_PHOTO = get_photo_path(5)
GENUINE_PHOTO = get_photo_path(5, 2)
IMPOSTOR_PHOTO = get_photo_path(8)


def build_packet(verifier, edge_bundle, photo):
    """Return a packet with all features of `photo`."""
    probe = verifier.probe(photo)
    features = {index: feature.compute_vector(probe) for index, feature in enumerate(edge_bundle.features)}
    return Packet(probe.quality, True, features)


def select_features(packet, indices):
    return replace(packet, features={index: packet.features[index] for index in indices})


def send_packet(gallery, packet):
    """Verify `packet` against the subject "ada". Return the result, or the `FeaturesNeeded` that was raised."""
    try:
        return gallery.verify(gallery.door_probe(packet.to_bytes(gallery.door_bundle)), "ada", caller=EDGE_CALLER)
    except errors.FeaturesNeeded as feature_request:
        return feature_request


def get_requested_indices(verifier, edge_bundle, packet, template):
    """Return the feature indices that a comparison of `packet` with `template` requests, or None if it is decided."""
    try:
        verifier.verify(EdgeProbe.from_packet(verifier.extractor, edge_bundle, packet.to_bytes(edge_bundle)), template)
    except errors.FeaturesNeeded as feature_request:
        return feature_request.feature_indices
    return None


@pytest.fixture(scope="module")
def edge_bundle(offline):
    return DoorBundle.from_bundle(offline.bundle, offline.extractor)


@pytest.fixture(scope="module")
def template(offline):
    return offline.template(REFERENCE_PHOTO)


@pytest.fixture(scope="module")
def genuine_packet(offline, edge_bundle):
    return build_packet(offline, edge_bundle, GENUINE_PHOTO)


@pytest.fixture(scope="module")
def impostor_packet(offline, edge_bundle):
    return build_packet(offline, edge_bundle, IMPOSTOR_PHOTO)


@pytest.fixture(scope="module")
def first_route_indices(offline, edge_bundle, genuine_packet, template):
    return get_requested_indices(offline, edge_bundle, select_features(genuine_packet, []), template)


@pytest.fixture(scope="module")
def remaining_indices(genuine_packet, first_route_indices):
    return sorted(set(genuine_packet.features) - set(first_route_indices))


@pytest.fixture(scope="module")
def inconclusive_packet(offline, edge_bundle, template, genuine_packet, impostor_packet, first_route_indices):
    """The first route's features, interpolated between the genuine subject and an impostor so that it escalates."""
    for weight in np.linspace(0, 1, 41):
        features = {
            index: unit_length(weight * genuine_packet.features[index] + (1 - weight) * impostor_packet.features[index])
            for index in first_route_indices
        }
        packet = replace(genuine_packet, features=features)
        if get_requested_indices(offline, edge_bundle, packet, template):
            return packet
    raise AssertionError("the first route decides every interpolated packet")


@pytest.fixture
def enrolled_gallery(gallery):
    gallery.enrol("ada", REFERENCE_PHOTO)
    return gallery


@pytest.fixture
def exhausted_gallery(enrolled_gallery, inconclusive_packet):
    """A gallery that has made the maximum number of score-dependent feature requests for "ada"."""
    for _ in range(MAX_REQUESTS_PER_SUBJECT):
        send_packet(enrolled_gallery, inconclusive_packet)
    return enrolled_gallery


@pytest.fixture
def liveness_gallery(fresh_home):
    """A gallery that would use a photo's pixels for a liveness check and for a recheck of every decision."""
    with faceroute.open_gallery(bundle="offline", liveness=lambda pixels, box: True, recheck_share=1) as gallery:
        gallery.enrol("ada", REFERENCE_PHOTO)
        yield gallery


@pytest.mark.parametrize("photo", [GENUINE_PHOTO, IMPOSTOR_PHOTO], ids=["genuine", "impostor"])
def test_every_route_scores_a_packet_as_it_scores_the_photo(verifier, photo):
    edge_bundle = DoorBundle.from_bundle(verifier.bundle, verifier.extractor)
    template = verifier.template(REFERENCE_PHOTO)
    photo_probe = verifier.probe(photo)
    content = build_packet(verifier, edge_bundle, photo).to_bytes(edge_bundle)
    packet_probe = EdgeProbe.from_packet(verifier.extractor, edge_bundle, content)
    assert packet_probe.quality == photo_probe.quality
    for route_name in verifier.bundle.routes:
        expected = template.score_probe(verifier.bundle, route_name, photo_probe).z_score
        actual = template.score_probe(verifier.bundle, route_name, packet_probe).z_score
        assert actual == pytest.approx(expected, abs=0.05)


class RednessMeasure:
    names = ("redness",)
    models = ()

    def measure(self, face):
        return [face.crop[..., 0].mean()]


def test_a_device_computes_and_sends_the_bundles_plugin_measures(offline, monkeypatch):
    load_installed_class = parts.load_component_class

    def load_component_class(component_type, name):
        return RednessMeasure if name == "red" else load_installed_class(component_type, name)

    monkeypatch.setattr(parts, "load_component_class", load_component_class)
    bundle = replace(offline.bundle, config=offline.bundle.config | {"measures": [{"part": "red"}]})
    response = DoorBundle.from_bundle(bundle, Extractor.from_bundle(bundle)).model_dump(mode="json")
    edge_bundle = DoorBundle.from_response(response)
    quality = edge_bundle.build_extractor().extract_probe(Photo(REFERENCE_PHOTO)).quality
    received = Packet.from_bytes(Packet(quality, True, {}).to_bytes(edge_bundle), edge_bundle)
    assert received.quality.redness == quality.redness > 0


def test_requests_for_the_first_routes_features_are_not_limited(
    enrolled_gallery, genuine_packet, inconclusive_packet, remaining_indices
):
    for _ in range(MAX_REQUESTS_PER_SUBJECT + 1):
        assert not send_packet(enrolled_gallery, select_features(genuine_packet, [])).inconclusive
    assert send_packet(enrolled_gallery, inconclusive_packet).feature_indices != remaining_indices


def test_concurrent_score_dependent_requests_are_limited_per_subject(
    enrolled_gallery, inconclusive_packet, remaining_indices
):
    with ThreadPoolExecutor(4) as pool:
        requests = list(pool.map(lambda _: send_packet(enrolled_gallery, inconclusive_packet), range(8)))
    score_dependent = [request for request in requests if request.feature_indices != remaining_indices]
    assert len(score_dependent) == MAX_REQUESTS_PER_SUBJECT


def test_past_the_limit_all_features_are_requested_whatever_the_score(
    exhausted_gallery, genuine_packet, impostor_packet, first_route_indices, remaining_indices
):
    for packet in (genuine_packet, impostor_packet):
        request = send_packet(exhausted_gallery, select_features(packet, first_route_indices))
        assert request.feature_indices == remaining_indices


def test_a_feature_request_is_not_an_attempt(exhausted_gallery, genuine_packet, inconclusive_packet):
    send_packet(exhausted_gallery, select_features(genuine_packet, []))
    send_packet(exhausted_gallery, inconclusive_packet)
    assert exhausted_gallery.subject("ada").failed_attempts == 0
    assert not list_decisions(exhausted_gallery)


def test_a_rejected_packet_is_a_failed_attempt(exhausted_gallery, impostor_packet):
    assert not send_packet(exhausted_gallery, impostor_packet)
    assert exhausted_gallery.subject("ada").failed_attempts == 1


def test_a_match_resets_the_request_limit(exhausted_gallery, genuine_packet, inconclusive_packet, remaining_indices):
    assert send_packet(exhausted_gallery, genuine_packet).decision == "match"
    assert send_packet(exhausted_gallery, inconclusive_packet).feature_indices != remaining_indices


def test_a_subject_with_recorded_requests_can_be_erased(exhausted_gallery):
    exhausted_gallery.erase("ada")
    with pytest.raises(errors.UnknownSubject):
        exhausted_gallery.subject("ada")


def test_a_keys_score_dependent_requests_are_limited_within_a_period(fresh_home, inconclusive_packet, monkeypatch):
    with faceroute.open_gallery(bundle="offline", limits=faceroute.AttemptLimits(per_key=1, seconds=60)) as gallery:
        gallery.enrol("ada", REFERENCE_PHOTO)
        next_route_indices = send_packet(gallery, inconclusive_packet).feature_indices
        assert set(next_route_indices) < set(send_packet(gallery, inconclusive_packet).feature_indices)
        get_real_time = time.time
        monkeypatch.setattr(time, "time", lambda: get_real_time() + 61)
        assert send_packet(gallery, inconclusive_packet).feature_indices == next_route_indices


def test_a_gallery_with_a_liveness_check_requires_one_on_the_device(liveness_gallery, genuine_packet):
    with pytest.raises(errors.LivenessRequired):
        send_packet(liveness_gallery, replace(genuine_packet, live=False))


def test_the_server_applies_the_quality_gate_to_a_packet(liveness_gallery, genuine_packet, first_route_indices):
    packet = select_features(genuine_packet, first_route_indices)
    result = send_packet(liveness_gallery, replace(packet, quality=replace(packet.quality, exposure=0.01)))
    assert result.decision == "retake"
    assert "too dark" in result.reasons[0]


def test_a_packet_cannot_be_enrolled(liveness_gallery, edge_bundle, genuine_packet):
    probe = liveness_gallery.door_probe(genuine_packet.to_bytes(edge_bundle))
    with pytest.raises(errors.NoUsableFace):
        liveness_gallery.enrol("bo", probe)


def test_decisions_on_partial_packets_are_not_rechecked(liveness_gallery, genuine_packet, first_route_indices, caplog):
    packet = select_features(genuine_packet, first_route_indices)
    assert send_packet(liveness_gallery, packet).decision == "match"
    send_packet(liveness_gallery, replace(packet, quality=replace(packet.quality, exposure=0.01)))
    liveness_gallery.verifier.monitor.wait_for_rechecks()
    assert [row["recheck_agreed"] for row in list_decisions(liveness_gallery)] == [None, None]
    assert not caplog.records


def test_a_packet_for_the_previous_bundle_is_rejected(liveness_gallery, edge_bundle, genuine_packet, twin_bundle):
    content = genuine_packet.to_bytes(edge_bundle)
    probe = liveness_gallery.door_probe(content)
    liveness_gallery.move(twin_bundle)
    with pytest.raises(errors.WrongBundle):
        liveness_gallery.verify(probe, "ada")
    with pytest.raises(errors.WrongBundle):
        liveness_gallery.door_probe(content)


@pytest.mark.parametrize(
    ("measures", "message"), [({"pose": np.nan}, "pose .* got nan"), ({"exposure": 2}, "exposure .* got 2")]
)
def test_a_measure_out_of_range_is_rejected(edge_bundle, genuine_packet, measures, message):
    packet = replace(genuine_packet, quality=replace(genuine_packet.quality, **measures))
    with pytest.raises(errors.InvalidFeatures, match=message):
        Packet.from_bytes(packet.to_bytes(edge_bundle), edge_bundle)


@pytest.mark.parametrize(
    ("is_quantized", "corrupt_vector", "message"),
    [
        (False, lambda vector: vector * np.inf, "not finite"),
        (False, lambda vector: vector * 0, "norm of one"),
        (False, lambda vector: vector[1:], "must have .* values"),
        (True, lambda vector: np.ones(10**6, np.float32), "must have .* values"),
    ],
    ids=["infinite", "zero", "short", "decompression bomb"],
)
def test_an_invalid_feature_is_rejected(edge_bundle, genuine_packet, is_quantized, corrupt_vector, message):
    index = [bool(feature.step) for feature in edge_bundle.features].index(is_quantized)
    packet = replace(genuine_packet, features={index: corrupt_vector(genuine_packet.features[index])})
    with pytest.raises(errors.InvalidFeatures, match=message):
        Packet.from_bytes(packet.to_bytes(edge_bundle), edge_bundle)


@pytest.mark.parametrize(
    ("corrupt_content", "message"),
    [
        (lambda content: content[:-1], "header declares"),
        (lambda content: content.replace(b"[[0,", b"[[99,"), "index must be less than .* got 99"),
        (lambda content: content.replace(b"[[0,", b"[[0,0],[0,"), "at most once"),
        (lambda content: REFERENCE_PHOTO.read_bytes(), "line of JSON"),
    ],
    ids=["truncated", "unknown index", "duplicate index", "photo"],
)
def test_a_malformed_packet_is_rejected(edge_bundle, genuine_packet, corrupt_content, message):
    content = select_features(genuine_packet, [0]).to_bytes(edge_bundle)
    with pytest.raises(errors.InvalidFeatures, match=message):
        Packet.from_bytes(corrupt_content(content), edge_bundle)


def test_an_impostors_corrupted_packet_never_matches(offline, edge_bundle, impostor_packet, template):
    content = impostor_packet.to_bytes(edge_bundle)

    @given(st.integers(0, len(content)) | st.integers(0, 300), st.binary(min_size=1, max_size=8))
    def check_corruption(offset, noise):
        corrupted = content[:offset] + noise + content[offset + len(noise) :]
        with suppress(errors.InvalidFeatures, errors.WrongBundle):
            assert not offline.verify(EdgeProbe.from_packet(offline.extractor, edge_bundle, corrupted), template)

    check_corruption()


def test_the_edge_bundle_is_too_small_to_hold_a_projection_or_a_template(edge_bundle):
    assert len(edge_bundle.model_dump_json()) < 4000


@pytest.mark.parametrize(
    ("changes", "feature_changes", "message"),
    [
        ({"format": 2}, {}, "same version"),
        ({"pose_model": [[float("nan"), 0]] * 11}, {}, "pose_model"),
        ({}, {"descriptor": {}}, "must be a component name"),
        ({}, {"descriptor": {"part": "os:system"}}, "not among the installed"),
        ({"measure_parts": [{"part": "os:system"}]}, {}, "not among the installed"),
        ({}, {"length": 3}, "differ from the server's"),
        ({"models": []}, {}, "other model files"),
    ],
)
def test_a_device_rejects_an_incompatible_edge_bundle(edge_bundle, changes, feature_changes, message):
    response = edge_bundle.model_dump(mode="json") | changes
    response["features"] = [response["features"][0] | feature_changes]
    with pytest.raises((errors.InvalidBundle, errors.InvalidConfig), match=message):
        DoorBundle.from_response(response).build_extractor()


def test_a_device_rejects_an_edge_bundle_with_other_measures(edge_bundle):
    response = edge_bundle.model_dump(mode="json") | {"measures": edge_bundle.measures[1:]}
    with pytest.raises(errors.InvalidBundle, match="differ from the server's"):
        DoorBundle.from_response(response).build_extractor()
