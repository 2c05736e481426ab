"""Stored data of earlier releases. Each file in `released/` was written by the release of its format."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
from support import ORL, RELEASED_DIRECTORY, add_mask, compress_heavily, get_photo_path, list_decisions, load_pixels

import faceroute
from faceroute.bundle.files import read_bundle, write_bundle
from faceroute.gallery.backup import restore
from faceroute.recognizers.route import compute_embeddings
from faceroute.recognizers.scorer import Scorer

#: This key was generated for the ORL galleries in `released/`, and protects nothing else.
MASTER_KEY = "A9qoDhGeCjX8x2EkUyr3AIqMzCvW3_m6LO_7ovAMHwI"
FINGERPRINTS = {
    "bundle-1": "7c4f21ee30e07117",
    "bundle-2": "987a2c4cda906846",
    "bundle-3": "a78ff26c083d0d30",
    "bundle-4": "f5d2ed173ffe0433",
    "bundle-5": "7704785489667f9f",
}
DECISIONS = json.loads((RELEASED_DIRECTORY / "bundle-decisions.json").read_text())
# Version 0.4 read bundle-3, and rewrote it in format 4.
DECISIONS["bundle-4"] = DECISIONS["bundle-3"]
DESCRIPTORS = dict(np.load(RELEASED_DIRECTORY / "descriptors.npz"))


def get_released_descriptor(photo_name, view):
    return DESCRIPTORS[f"{photo_name}|{json.loads(view.descriptor)['part']}|{int(view.mirrored)}"][None]


@pytest.fixture(params=product(FINGERPRINTS, ["as stored", "rewritten"]), ids=" ".join)
def released_bundle(request, tmp_path):
    """A verifier for a released bundle, and the decisions that its release made with it."""
    name, variant = request.param
    directory = RELEASED_DIRECTORY / name
    assert read_bundle(directory).fingerprint == FINGERPRINTS[name]
    if variant == "rewritten":
        write_bundle(read_bundle(directory), tmp_path / "rewritten")
        directory = tmp_path / "rewritten"
    return faceroute.load(directory), DECISIONS[name]


def test_a_bundle_decides_as_its_release_did(released_bundle):
    verifier, expected_decisions = released_bundle
    for expected in expected_decisions:
        result = verifier.verify(ORL / expected["probe"], ORL / expected["reference"], route=expected["route"])
        assert result.decision == expected["decision"]


def test_photos_give_the_released_descriptors():
    """CPUs round differently, which moves landmarks by hundredths of a pixel. Half a pixel fails this test."""
    verifier = faceroute.load(RELEASED_DIRECTORY / "bundle-3")
    for photo_name in {key.partition("|")[0] for key in DESCRIPTORS}:
        probe = verifier.probe(ORL / photo_name)
        for view in verifier.bundle.all_views:
            assert probe.extract_descriptor(view) @ get_released_descriptor(photo_name, view)[0] > 0.996


def test_the_released_descriptors_give_the_released_scores(released_bundle):
    """No pixels are read, so the tolerance is tight on every CPU."""
    verifier, expected_decisions = released_bundle
    route = verifier.bundle.routes["fusion"]
    for expected in expected_decisions:
        probe_descriptors = {view: get_released_descriptor(expected["probe"], view) for view in route.views}
        reference_descriptors = {
            view: get_released_descriptor(expected["reference"], view) for view in route.reference_views
        }
        probe = compute_embeddings(route.scorers, route.mirrored, probe_descriptors)
        template = compute_embeddings(route.scorers, route.mirrored, reference_descriptors, [np.arange(1)])
        scores = np.ravel(list(map(Scorer.compute_scores, route.scorers, probe, template)))
        assert scores == pytest.approx(expected["scores"], abs=1e-4)


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_format_2_gallery_opens_intact(is_restored, database, tmp_path, monkeypatch):
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", MASTER_KEY)
    path = shutil.copyfile(RELEASED_DIRECTORY / "database-2.sqlite", tmp_path / "old.sqlite")
    if is_restored:
        restore(path, database)
    with faceroute.open_gallery(database if is_restored else path, create=False) as gallery:
        assert [(subject.id, subject.photos) for subject in gallery.subjects()] == [("s1", 2), ("s7", 1)]
        rows = list(gallery.audit())
        if is_restored:
            assert rows.pop()["decision"] == "restored"
        assert [(row["subject"], row["decision"], row["failed_attempts"]) for row in rows] == [
            ("s7", "match", 0),
            ("s1", "no_match", 1),
        ]
        assert gallery.verify(get_photo_path(7, 9), "s7")
        assert not gallery.verify(get_photo_path(2), "s1")


@pytest.fixture(scope="module")
def verifier_0_3(home):
    return faceroute.load(RELEASED_DIRECTORY / "bundle-3")


@pytest.fixture(params=["as stored", "rewritten"])
def template_0_3(request, verifier_0_3):
    """A template of photos 1 and 2 of subject 7. It does not store their recognisability."""
    template = faceroute.Template.from_bytes((RELEASED_DIRECTORY / "template-1.bin").read_bytes(), verifier_0_3.bundle)
    if request.param == "rewritten":
        return faceroute.Template.from_bytes(template.to_bytes(), verifier_0_3.bundle)
    return template


def test_a_template_of_0_3_scores_as_a_new_one_does(verifier_0_3, template_0_3):
    new_template = verifier_0_3.template([get_photo_path(7, 1), get_photo_path(7, 2)])
    result = verifier_0_3.verify(get_photo_path(7, 9), template_0_3)
    assert result
    assert result.llr == pytest.approx(verifier_0_3.verify(get_photo_path(7, 9), new_template).llr, abs=0.3)
    assert not verifier_0_3.verify(get_photo_path(8), template_0_3)


def test_a_template_of_0_3_requires_a_clearly_recognisable_probe(verifier_0_3, template_0_3):
    new_template = verifier_0_3.template([get_photo_path(7, 1), get_photo_path(7, 2)])
    degraded = compress_heavily(load_pixels(7, 9), 7)
    assert not verifier_0_3.verify(degraded, template_0_3).steps
    assert verifier_0_3.verify(degraded, new_template).steps


@pytest.mark.parametrize("first_operation", ["verify", "identify"])
def test_a_gallery_of_0_3_opens_intact_and_rejects_masked_impostors(first_operation, database, tmp_path, monkeypatch):
    """0.3 enrolled the subject "masked" from a masked photo, which the current quality gate rejects."""
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", MASTER_KEY)
    restore(shutil.copyfile(RELEASED_DIRECTORY / "database-3.sqlite", tmp_path / "old.sqlite"), database)
    with faceroute.open_gallery(database, create=False, limits=faceroute.AttemptLimits(per_subject=100)) as gallery:
        assert [(subject.id, subject.photos) for subject in gallery.subjects()] == [("masked", 1), ("s1", 2), ("s7", 1)]
        assert [row["decision"] for row in gallery.audit()] == ["match", "no_match", "restored"]
        if first_operation == "identify":
            assert gallery.identify(get_photo_path(7, 9), rate=0.05).subject == "s7"
        assert gallery.verify(get_photo_path(7, 9), "s7")
        assert not gallery.verify(get_photo_path(2), "s1")
        assert gallery.verify(compress_heavily(load_pixels(7, 9), 7), "s7").steps
        impostors = [gallery.verifier.probe(add_mask(load_pixels(subject))) for subject in range(21, 41)]
        assert not any(
            gallery.verify(probe, "masked") or gallery.identify(probe, rate=0.03).subject == "masked"
            for probe in impostors
        )


def test_a_bundle_of_0_5_keeps_its_treatments():
    verifier = faceroute.load(RELEASED_DIRECTORY / "bundle-5")
    assert verifier.verify(np.rot90(load_pixels(7, 9)), get_photo_path(7, 1)).treatments == ("turn",)


def test_a_backup_of_0_5_opens_intact(database, monkeypatch):
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", MASTER_KEY)
    restore(RELEASED_DIRECTORY / "database-4.sqlite", database)
    with faceroute.open_gallery(database, create=False) as gallery:
        assert [(subject.id, subject.photos, subject.name, subject.fields) for subject in gallery.subjects()] == [
            ("s1", 2, "First", {"floor": "2"}),
            ("s7", 1, None, {}),
        ]
        assert [row["decision"] for row in list_decisions(gallery)] == ["match", "no_match", "identified"]
        assert gallery.verify(get_photo_path(7, 9), "s7")
        assert not gallery.verify(get_photo_path(2), "s1")
        assert gallery.identify(get_photo_path(7, 9), rate=0.05).subject == "s7"
        assert not gallery.check()
