"""Tests against the real bob.bio.base. It needs NumPy 1, so `make test-bob` runs them in a separate environment."""

import csv
import os
import subprocess
import sys

import numpy as np
import pytest
from support import BLANK_IMAGE, encode_image, get_photo_path, load_pixels

from faceroute.errors import UnreadablePhoto
from faceroute.multimodal import FaceModality
from faceroute.multimodal.score_files import read_scores

pytest.importorskip("bob.bio.base")

from faceroute.multimodal.bob_bio import FaceAlgorithm

EXPERIMENT = """
import bob.io.base
from bob.bio.base.pipelines import Database
from bob.pipelines import Sample, SampleSet
from faceroute.multimodal.bob_bio import face_pipeline

def build_sample_sets(role):
    return [
        SampleSet(
            [Sample(bob.io.base.load(f"{role}{subject}.png"), key=f"{role}{subject}")],
            key=f"{role}{subject}", template_id=f"{role}{subject}", subject_id=str(subject),
        )
        for subject in (31, 32, 33)
    ]

class FaceDatabase(Database):
    def background_model_samples(self): return []
    def references(self, group="dev"): return build_sample_sets("reference")
    def probes(self, group="dev"): return build_sample_sets("probe")
    def all_samples(self, groups=None): return []
    def groups(self): return ["dev"]
    def protocols(self): return ["all"]

database = FaceDatabase("all", score_all_vs_all=True)
pipeline = face_pipeline("offline")
"""


@pytest.fixture
def algorithm():
    return FaceAlgorithm("offline")


@pytest.fixture
def templates(algorithm):
    """A valid template of subject 31, and the template of a failed enrolment."""
    return algorithm.create_templates([[load_pixels(31)], [BLANK_IMAGE]], enroll=True)


@pytest.fixture
def channels_first_probe():
    return np.stack([load_pixels(31, 2)] * 3)


def test_the_bob_command_writes_the_modalitys_llrs_and_nan_for_a_failed_capture(offline, tmp_path):
    for subject in (31, 32, 33):
        probe_pixels = BLANK_IMAGE if subject == 33 else load_pixels(subject, 2)
        (tmp_path / f"reference{subject}.png").write_bytes(encode_image(np.dstack([load_pixels(subject)] * 3)))
        (tmp_path / f"probe{subject}.png").write_bytes(encode_image(probe_pixels))
    (tmp_path / "experiment.py").write_text(EXPERIMENT)
    bob_executable = os.path.join(os.path.dirname(sys.executable), "bob")
    command = [bob_executable, "bio", "pipeline", "simple", "experiment.py", "-o", "out"]
    subprocess.run(command, cwd=tmp_path, check=True)

    modality = FaceModality(offline)
    score_path = tmp_path / "out" / "scores-dev.csv"
    rows = list(csv.DictReader(score_path.read_text().splitlines()))
    assert len(rows) == 9
    for row in rows:
        template = modality.template([get_photo_path(row["bio_ref_subject_id"])])
        llr = modality.compare(tmp_path / f"{row['probe_template_id']}.png", template, full_strength=True).llr
        expected_score = np.nan if llr is None else llr
        assert float(row["score"]) == pytest.approx(expected_score, abs=1e-3, nan_ok=True)
    assert np.isnan(read_scores([score_path]).values).sum() == 3


def test_a_float_image_scores_the_same_as_uint8(algorithm, templates, channels_first_probe):
    scores = algorithm.compare(templates, [[channels_first_probe], [channels_first_probe.astype(float), BLANK_IMAGE]])
    assert scores[0, 0] == scores[0, 1] > 0


def test_a_failed_enrolment_scores_nan(algorithm, templates, channels_first_probe):
    scores = algorithm.compare(templates, [[channels_first_probe], [channels_first_probe.astype(float), BLANK_IMAGE]])
    assert np.isnan(scores[1]).all()


def test_floats_from_0_to_1_are_rejected(algorithm, templates, channels_first_probe):
    with pytest.raises(UnreadablePhoto, match="uint8"):
        algorithm.compare(templates, [[channels_first_probe / 255]])
