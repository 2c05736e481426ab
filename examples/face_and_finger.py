"""Multimodal verification that captures a face first, and a fingerprint only if the face is inconclusive.

    python examples/face_and_finger.py OUTPUT_DIRECTORY

The faces are real: they are the ORL samples. THE FINGERPRINT IS SIMULATED as a noisy random vector per subject, so the
results say nothing about real fingerprints. The score files and the policy are written to OUTPUT_DIRECTORY.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import faceroute
from faceroute.arrays import Array
from faceroute.datasets.photos import SAMPLE_FACES
from faceroute.datasets.scores import write_scores
from faceroute.multimodal import Comparison, FaceModality, Modality, Policy, Runner
from faceroute.multimodal.fitting import fit
from faceroute.multimodal.score_files import read_scores

# The training set is too small to support a much lower target.
FMR = 0.01
TRAINING_SUBJECTS = range(1, 27)
TEST_SUBJECTS = range(31, 41)
FEATURE_COUNT = 24
NOISE_STD = 0.6

Modalities = dict[str, Modality[Any]]
#: Returns a sample, given the modality's name, the subject's number and the sample's number.
Capture = Callable[[str, int, int], Any]


class SimulatedFinger:
    """A custom modality needs only these four members."""

    cost = 5.0  # A fingerprint takes the user more effort than a photo.

    def quality(self, sample: Array) -> float | None:
        return None

    def template(self, samples: Sequence[Array]) -> bytes:
        return np.mean(samples, axis=0).astype("<f4").tobytes()

    def compare(self, sample: Array, template: bytes, *, full_strength: bool = False) -> Comparison:
        squared_distance = np.square(sample - np.frombuffer(template, "<f4")).sum()
        genuine_variance = 2 * NOISE_STD**2
        impostor_variance = 2 + 2 * NOISE_STD**2
        log_normalizer = FEATURE_COUNT * math.log(impostor_variance / genuine_variance)
        natural_llr = (log_normalizer - squared_distance * (1 / genuine_variance - 1 / impostor_variance)) / 2
        return Comparison(natural_llr / math.log(10))


def capture_sample(verifier: faceroute.Verifier, modality_name: str, subject: int, sample_number: int) -> Any:
    """Return an ORL photo's probe, or a simulated fingerprint."""
    if modality_name == "face":
        return verifier.probe(SAMPLE_FACES / f"s{subject}" / f"{sample_number}.png")
    fingerprint = np.random.default_rng(subject).normal(size=FEATURE_COUNT)
    return fingerprint + np.random.default_rng([subject, sample_number]).normal(0, NOISE_STD, FEATURE_COUNT)


def enrol_subject(modalities: Modalities, capture: Capture, subject: int) -> dict[str, bytes]:
    """Return each modality's template of the subject's first sample."""
    return {name: modality.template([capture(name, subject, 1)]) for name, modality in modalities.items()}


def train_policy(modalities: Modalities, capture: Capture, output_directory: Path) -> Policy:
    """Score all pairs of training subjects, write the score files, and fit a policy, as `faceroute fuse` does."""
    templates = {subject: enrol_subject(modalities, capture, subject) for subject in TRAINING_SUBJECTS}
    score_paths = [output_directory / f"{name}.txt" for name in modalities]
    for path, (name, modality) in zip(score_paths, modalities.items(), strict=True):
        rows = []
        for subject, sample_number in product(TRAINING_SUBJECTS, (2, 3)):
            sample = capture(name, subject, sample_number)
            probe_id = f"{subject}/{sample_number}"
            for claimed_subject in TRAINING_SUBJECTS:
                llr = modality.compare(sample, templates[claimed_subject][name], full_strength=True).llr
                score = math.nan if llr is None else llr
                reference_id = f"{claimed_subject}/1"
                rows.append((probe_id, str(subject), probe_id, reference_id, str(claimed_subject), str(score)))
        # The policy stores the source of the face scores, and rejects any other bundle.
        source = modality.get_source() if isinstance(modality, FaceModality) else None
        write_scores(rows, path, source)
    return fit(read_scores(score_paths), FMR).policy()


def verify_test_subjects(runner: Runner, modalities: Modalities, capture: Capture) -> None:
    """Print each test subject's verdicts for a genuine attempt, one without a face, and an impostor's attempt."""

    def run_attempt(label: str, subject: int, templates: dict[str, bytes], missing_modality: str = "") -> None:
        verdict = runner.verify(templates, lambda name: None if name == missing_modality else capture(name, subject, 2))
        print(f"{label:20} {verdict.decision:9} asked for: {', '.join(verdict.comparisons)}")

    print("The faces are real. The finger is simulated.")
    for index, subject in enumerate(TEST_SUBJECTS):
        templates = enrol_subject(modalities, capture, subject)
        run_attempt(f"s{subject}", subject, templates)
        run_attempt(f"s{subject}, face covered", subject, templates, missing_modality="face")
        run_attempt(f"impostor of s{subject}", TEST_SUBJECTS[index - 1], templates)


def main(output_directory: Path) -> None:
    verifier = faceroute.load("offline")
    modalities: Modalities = {"face": FaceModality(verifier), "finger": SimulatedFinger()}
    capture = partial(capture_sample, verifier)
    output_directory.mkdir(parents=True, exist_ok=True)
    policy_path = output_directory / "policy.json"
    train_policy(modalities, capture, output_directory).save(policy_path)
    verify_test_subjects(Runner(Policy.load(policy_path), modalities), modalities, capture)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "face-and-finger"))
