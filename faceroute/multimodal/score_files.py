"""Join the score files of several matchers into one table with a row per attempt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Self

import numpy as np

from faceroute.arrays import Array
from faceroute.datasets.score_source import ScoreSource
from faceroute.datasets.scores import LabelIndex, ScoreFile, read_score_file
from faceroute.datasets.tables import normalize_text
from faceroute.errors import InvalidDataset


@dataclass(frozen=True)
class Scores:
    """The scores of several matchers on the same attempts. Indexing it with an array selects attempts."""

    #: The name of each matcher.
    names: tuple[str, ...]
    #: Shape (attempts, matchers). Higher is more similar, and NaN is missing.
    values: Array
    #: The sample qualities, with the shape of `values`. NaN is unknown.
    qualities: Array
    #: For each attempt, the index of the subject who provided the probe.
    real_subjects: Array
    #: For each attempt, the index of the subject whose identity was claimed.
    claimed_subjects: Array
    #: The source of each matcher's scores, by name, for the files that record one.
    sources: Mapping[str, ScoreSource] = field(default_factory=dict)

    @cached_property
    def is_genuine(self) -> Array:
        """A boolean mask of the attempts whose real and claimed subjects are equal."""
        return self.real_subjects == self.claimed_subjects

    def __getitem__(self, rows: Array) -> Self:
        return replace(
            self,
            values=self.values[rows],
            qualities=self.qualities[rows],
            real_subjects=self.real_subjects[rows],
            claimed_subjects=self.claimed_subjects[rows],
        )

    def select_subjects(self, subjects: Array) -> Self:
        """Return the attempts whose real and claimed subjects are both among the indices `subjects`."""
        return self[np.isin(self.real_subjects, subjects) & np.isin(self.claimed_subjects, subjects)]

    def shuffle_subjects(self, seed: int) -> Array:
        """Return the distinct subject indices in a random order that `seed` determines."""
        return np.random.default_rng(seed).permutation(np.union1d(self.real_subjects, self.claimed_subjects))

    def get_matcher_scores(self, matcher_index: int, rows: Array) -> tuple[Array, Array]:
        """Return the scores and the qualities of matcher `matcher_index` for the attempts at `rows`."""
        return self.values[rows, matcher_index], self.qualities[rows, matcher_index]


def read_scores(paths: Sequence[Path], missing: float | None = None) -> Scores:
    """Read one score file per matcher from `paths`, and return the scores joined by attempt.

    A matcher is named after its file's stem, or after the whole path if two stems are equal. `missing` is the value
    that marks a missing score, or NaN if there is no such value. By default it is -1 in a file that has no other
    negative score.

    Raises `InvalidDataset` if a file is malformed, ambiguous or repeated, or if two files have no attempt in common.
    """
    if len({path.resolve() for path in paths}) < len(paths):
        raise InvalidDataset("a score file is listed twice; pass one file per matcher")
    names = [normalize_text(path.stem) for path in paths]
    if len(set(names)) < len(names):
        names = [path.as_posix() for path in paths]
    label_index = LabelIndex()
    files = [read_score_file(path, label_index, missing) for path in paths]
    attempt_keys, rows_by_file = _join_attempts(files)
    values = np.full((len(attempt_keys), len(files)), np.nan)
    qualities = np.full_like(values, np.nan)
    for matcher_index, (file, rows) in enumerate(zip(files, rows_by_file, strict=True)):
        values[rows, matcher_index] = file.values
        qualities[rows, matcher_index] = file.qualities
    # Subjects are renumbered in the order of their ids, so that the row order does not affect the folds.
    labels = list(label_index)
    ranks = np.argsort(sorted(range(len(labels)), key=lambda index: labels[index]))
    sources = {name: file.source for name, file in zip(names, files, strict=True) if file.source}
    return Scores(tuple(names), values, qualities, ranks[attempt_keys[:, 0]], ranks[attempt_keys[:, 1]], sources)


def _join_attempts(files: Sequence[ScoreFile]) -> tuple[Array, list[Array]]:
    """Return the keys of all attempts, and each file's row indices into them. Repeated keys are paired in order."""
    keys = np.concatenate([file.keys for file in files])
    file_offsets = np.cumsum([len(file.keys) for file in files])[:-1]

    def count_repeats_per_file(codes: Array) -> Array:
        return np.concatenate([_count_earlier_occurrences(file_codes) for file_codes in np.split(codes, file_offsets)])

    codes = _encode_pairs(keys[:, 0], keys[:, 1])
    # If each pair of subjects occurs once per file, probe labels are ignored, so they may differ between modalities.
    if count_repeats_per_file(codes).any():
        codes = _encode_pairs(codes, keys[:, 2] + 1)
        codes = _encode_pairs(codes, count_repeats_per_file(codes))
    rows_by_file = np.split(codes, file_offsets)
    for first, second in combinations(range(len(files)), 2):
        if not np.isin(rows_by_file[first], rows_by_file[second]).any():
            raise InvalidDataset(
                f"{files[first].path} and {files[second].path} have no attempt in common; use the same subject ids "
                "in every file, and the same probe labels if a pair of subjects occurs more than once"
            )
    attempt_keys = np.empty((codes.max() + 1, 3), int)
    attempt_keys[codes] = keys
    return attempt_keys, rows_by_file


def _encode_pairs(first: Array, second: Array) -> Array:
    """Return consecutive codes for the distinct pairs of non-negative integers (`first[i]`, `second[i]`)."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def _count_earlier_occurrences(codes: Array) -> Array:
    order = np.argsort(codes, kind="stable")
    counts = np.empty_like(codes)
    counts[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return counts
