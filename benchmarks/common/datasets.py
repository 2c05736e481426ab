"""Read the public data sets, and split their subjects into calibration and held-out halves.

docs/reference/benchmarks.md describes the layout of `data_directory`.
"""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from faceroute.datasets.pairs import ListedPair, read_pairs
from faceroute.datasets.photos import Sample, read_dataset

# In FairFace's CSV files, a spreadsheet has converted two age bands to dates.
CHILD_AGE_BANDS = {"0-2": "0-2", "03-Sep": "3-9", "Oct-19": "10-19"}
CALIBRATION_DATASETS = ("cfp", "faces96", "london", "muct", "yaleb")
# The selector needs difficult genuine pairs. The other data sets have few of those, and too few subjects to spare.
SELECTOR_DATASETS = ("cfp", "muct", "yaleb")
SELECTOR_SUBJECT_STRIDE = 5
FAIRFACE_FIT_COUNT = 10_000
FAIRFACE_CALIBRATION_COUNT_PER_GROUP = 450
#: The subjects of CFP's folds 1 to 5.
CFP_CALIBRATION_SUBJECT_COUNT = 250
CFP_HELD_OUT_FOLDS = range(6, 11)


class PosedPhoto(NamedTuple):
    """A photo of Pointing'04, with its ground-truth angles in degrees."""

    path: Path
    subject_id: str
    #: Negative if the subject turns to their own left.
    yaw: int
    pitch: int


def list_subject_ids(samples: Iterable[Sample]) -> list[str]:
    """Return the distinct subject ids of `samples`, sorted."""
    return sorted({sample.subject_id for sample in samples})


def select_subjects(samples: Sequence[Sample], subject_slice: slice) -> list[Sample]:
    """Return the samples of the subjects that `subject_slice` selects from the sorted subject ids."""
    subject_ids = set(list_subject_ids(samples)[subject_slice])
    return [sample for sample in samples if sample.subject_id in subject_ids]


def select_random_samples(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Return up to `count` of `samples`, drawn without replacement with a fixed seed."""
    return [samples[index] for index in np.random.default_rng(0).permutation(len(samples))[:count]]


def exclude_profiles(samples: Iterable[Sample]) -> list[Sample]:
    """Return `samples` without CFP's profile photos."""
    return [sample for sample in samples if "profile" not in sample.path.name]


def group_paths_by_subject(samples: Iterable[Sample]) -> dict[str, list[Path]]:
    """Return the photo paths of each subject, in the order of `samples`."""
    paths_by_subject: dict[str, list[Path]] = {}
    for sample in samples:
        paths_by_subject.setdefault(sample.subject_id, []).append(sample.path)
    return paths_by_subject


def read_calibration_half(data_directory: Path, name: str) -> list[Sample]:
    """Return the samples of the data set `name` on which the shipped bundles are calibrated."""
    return _split_dataset(data_directory, name)[0]


def read_held_out_half(data_directory: Path, name: str) -> list[Sample]:
    """Return the samples of the data set `name` whose subjects no shipped bundle was trained or calibrated on."""
    return _split_dataset(data_directory, name)[1]


def _split_dataset(data_directory: Path, name: str) -> tuple[list[Sample], list[Sample]]:
    samples = [replace(sample, source=name) for sample in read_dataset(data_directory / name)]
    if name == "cfp":
        calibration_slice = slice(CFP_CALIBRATION_SUBJECT_COUNT)
        held_out_slice = slice(CFP_CALIBRATION_SUBJECT_COUNT, None)
    else:
        calibration_slice = slice(0, None, 2)
        held_out_slice = slice(1, None, 2)
    return select_subjects(samples, calibration_slice), select_subjects(samples, held_out_slice)


def read_fairface(data_directory: Path, split: str) -> list[Sample]:
    """Return the photos of `split` ("train" or "val"), each as a separate subject.

    The `group` label is the race and gender of an adult, or the age band of a child.
    """
    directory = data_directory / "fairface"
    with (directory / f"{split}.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if (directory / row["file"]).exists()]
    samples = []
    for row in rows:
        age_band = CHILD_AGE_BANDS.get(row["age"])
        group = f"Aged {age_band}" if age_band else f"{row['race']} {row['gender']}"
        samples.append(Sample(directory / row["file"], row["file"], "fairface", labels=(("group", group),)))
    return samples


def read_shipped_training_set(data_directory: Path) -> list[Sample]:
    """Return the samples that the shipped bundles are trained on, each with its role.

    Projections and the cohort are fitted on FairFace only. The other data sets serve calibration and the selector.
    """
    fairface = read_fairface(data_directory, "train")
    samples = [replace(sample, role="fit") for sample in fairface[:FAIRFACE_FIT_COUNT]]
    for group in sorted({sample.group for sample in fairface}):
        members = [sample for sample in fairface[FAIRFACE_FIT_COUNT:] if sample.group == group]
        samples += [replace(sample, role="calibration") for sample in members[:FAIRFACE_CALIBRATION_COUNT_PER_GROUP]]
    for name in CALIBRATION_DATASETS:
        calibration_half = read_calibration_half(data_directory, name)
        selector_subject_ids = set[str]()
        if name in SELECTOR_DATASETS:
            selector_subject_ids.update(list_subject_ids(calibration_half)[::SELECTOR_SUBJECT_STRIDE])
        for sample in calibration_half:
            role = "selector" if sample.subject_id in selector_subject_ids else "calibration"
            samples.append(replace(sample, subject_id=f"{name}/{sample.subject_id}", role=role))
    return samples


def read_lfw_pairs(data_directory: Path) -> tuple[list[Sample], list[ListedPair]]:
    """Return LFW's samples and its 6,000 official pairs."""
    samples = read_dataset(data_directory / "lfw")
    return samples, read_pairs(data_directory / "lfw-pairs.txt", samples, data_directory)


def read_cfp_pairs(data_directory: Path, protocol: str) -> tuple[list[Sample], list[ListedPair]]:
    """Return CFP's held-out samples and their official pairs.

    `protocol` is "FF" (frontal reference, frontal probe) or "FP" (frontal reference, profile probe).
    """
    samples = read_held_out_half(data_directory, "cfp")
    samples_by_name = {f"{sample.subject_id}/{sample.path.name}": sample for sample in samples}
    directory = data_directory / "cfp-protocol"
    reference_names = _read_cfp_photo_names(directory / "Pair_list_F.txt")
    probe_names = _read_cfp_photo_names(directory / f"Pair_list_{protocol[1]}.txt")
    pairs = []
    for fold in CFP_HELD_OUT_FOLDS:
        for file_name in ("same.txt", "diff.txt"):
            lines = (directory / "Split" / protocol / f"{fold:02}" / file_name).read_text().split()
            for reference_id, probe_id in csv.reader(lines):
                probe = samples_by_name[probe_names[probe_id]]
                reference = samples_by_name[reference_names[reference_id]]
                pairs.append(ListedPair(probe, reference, str(fold)))
    return samples, pairs


def _read_cfp_photo_names(list_path: Path) -> dict[str, str]:
    """Map each photo id in the file `list_path` to "SUBJECT/POSE_FILE"."""
    names = {}
    for line in list_path.read_text().splitlines():
        photo_id, path = line.split()
        subject_id, pose, file_name = path.split("/")[-3:]
        names[photo_id] = f"{subject_id}/{pose}_{file_name}"
    return names


def read_pointing04(data_directory: Path) -> list[PosedPhoto]:
    """Return Pointing'04's photos, sorted by path. A file name ends with the signed pitch and yaw."""
    photos = []
    for path in sorted(data_directory.glob("pointing04/*/*.jpg")):
        pitch, yaw = map(int, re.findall(r"[+-]\d+", path.name))
        photos.append(PosedPhoto(path, path.parent.name, yaw, pitch))
    return photos
