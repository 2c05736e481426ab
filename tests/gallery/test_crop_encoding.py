"""The encoding of the face crops that a gallery stores in place of photos."""

import pytest
from support import compose_scene, darken_face, get_photo_path, load_pixels

from faceroute.gallery.crops import decode_crop_probe, encode_crop


def round_trip_probe(verifier, probe):
    crop, _ = encode_crop(verifier.extractor, probe)
    return decode_crop_probe(verifier.extractor, crop)


@pytest.fixture(scope="module")
def original(offline):
    return offline.probe(compose_scene((2400, 1800), (load_pixels(5), 5, 500, 600)))


def test_a_crop_discards_the_rest_of_the_photo(offline, original):
    assert max(round_trip_probe(offline, original).face.photo.get_pixels().shape) < 400


def test_a_crop_preserves_the_quality_measures(offline, original):
    quality = round_trip_probe(offline, original).quality
    for measure in ("face_size", "eye_distance", "sharpness", "contrast", "coverage", "pose", "confidence"):
        assert getattr(quality, measure) == pytest.approx(getattr(original.quality, measure), rel=0.03)
    assert quality.noise == pytest.approx(original.quality.noise, abs=0.2)


def test_a_crop_preserves_the_score(offline, original):
    crop_result = offline.verify(get_photo_path(5, 2), round_trip_probe(offline, original), route="tiny")
    photo_result = offline.verify(get_photo_path(5, 2), original, route="tiny")
    assert crop_result.steps[0].score == pytest.approx(photo_result.steps[0].score, abs=0.3)


def test_a_filtered_crop_keeps_its_discounted_recognisability(offline):
    treated = offline.probe(darken_face(load_pixels(5)))
    assert "brighten" in treated.treatments
    decoded = round_trip_probe(offline, treated)
    undiscounted = offline.extractor.measure_quality(decoded.face).recognisability
    assert decoded.recognisability == treated.recognisability < undiscounted
