"""Assign each subject one training role, so that no stage is evaluated on subjects that another was fitted on."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence

from faceroute.datasets.photos import ROLES, Sample
from faceroute.errors import InvalidDataset

FRACTIONS_WITH_FITTING = {"fit": 0.36, "calibration": 0.44, "selector": 0.1, "held_out": 0.1}
FRACTIONS_WITHOUT_FITTING = {"fit": 0.0, "calibration": 0.5, "selector": 0.25, "held_out": 0.25}
FRACTIONS_FOR_ADAPTED_ROUTES = {"fit": 0.0, "calibration": 0.72, "selector": 0.14, "held_out": 0.14}
MIN_SUBJECT_COUNT = 8

#: The samples of each of `ROLES`.
Split = dict[str, list[Sample]]


def split_subjects(samples: Sequence[Sample], fractions: Mapping[str, float], seed: int) -> Split:
    """Return `samples` grouped by role, with all samples of a subject in one role.

    If any sample has a role, the dataset's roles are used. Otherwise `fractions` gives the fraction of the subjects
    for each role, and `seed` determines the assignment.

    Raises `InvalidDataset` if a subject's roles are missing or inconsistent, or if roles must be assigned and fewer
    than `MIN_SUBJECT_COUNT` subjects have two photos.
    """
    has_roles = any(sample.role for sample in samples)
    roles = _collect_roles(samples) if has_roles else _assign_roles(samples, fractions, seed)
    split: Split = {}
    for role in ROLES:
        split[role] = [sample for sample in samples if roles[sample.subject_id] == role]
    return split


def count_subjects(samples: Sequence[Sample]) -> int:
    """Return the number of distinct subject ids in `samples`."""
    return len({sample.subject_id for sample in samples})


def _collect_roles(samples: Sequence[Sample]) -> dict[str, str]:
    roles: dict[str, str] = {}
    for sample in samples:
        first_role = roles.setdefault(sample.subject_id, sample.role)
        if not sample.role or sample.role != first_role:
            raise InvalidDataset(
                f"all photos of subject {sample.subject_id!r} must have the same non-empty role; "
                "correct the role column or delete it"
            )
    return roles


def _assign_roles(samples: Sequence[Sample], fractions: Mapping[str, float], seed: int) -> dict[str, str]:
    photo_counts = Counter(sample.subject_id for sample in samples)
    multi_photo_subject_count = sum(count > 1 for count in photo_counts.values())
    if multi_photo_subject_count < MIN_SUBJECT_COUNT:
        raise InvalidDataset(
            f"training needs {MIN_SUBJECT_COUNT} subjects with at least two photos each; "
            f"the dataset has {multi_photo_subject_count}"
        )

    def get_sort_key(subject_id: str) -> tuple[bool, bytes]:
        # Subjects with several photos come first, so that every role gets its fraction of the genuine pairs.
        return photo_counts[subject_id] < 2, hashlib.sha256(repr((seed, subject_id)).encode()).digest()

    roles: dict[str, str] = {}
    assigned_counts: Counter[str] = Counter()
    for subject_id in sorted(photo_counts, key=get_sort_key):
        # The role that is furthest below its target count gets the subject.
        roles[subject_id] = max(fractions, key=lambda role: fractions[role] * (len(roles) + 1) - assigned_counts[role])
        assigned_counts[roles[subject_id]] += 1
    return roles
