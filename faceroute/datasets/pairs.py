"""Read the photo pairs of an evaluation protocol."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from faceroute.datasets.ids import strip_zero_fraction
from faceroute.datasets.photos import Sample
from faceroute.datasets.tables import Record, normalize_text, parse_integer, read_rows, read_table, read_text
from faceroute.errors import InvalidDataset

DEFAULT_FOLD_COUNT = 10
EXPECTED_FORMATS = "'subject n m' or 'subject n other_subject m', or a CSV with the columns probe and reference"


@dataclass(frozen=True)
class ListedPair:
    """One comparison of a protocol, and the name of its cross-validation fold."""

    probe: Sample
    reference: Sample
    fold: str


def read_pairs(path: Path, samples: Sequence[Sample], photo_directory: Path) -> list[ListedPair]:
    """Return the pairs of `samples` that the file at `path` lists.

    The file has the format of LFW's `pairs.txt`, or is a CSV with the columns `probe` and `reference`, relative to
    `photo_directory`, and optionally `fold`. Unless it names several folds, the pairs are divided into
    `DEFAULT_FOLD_COUNT` consecutive folds.

    Raises `InvalidDataset` for a malformed line, a photo that is not in `samples`, or fewer than two pairs.
    """
    is_csv = any("probe" in line and "reference" in line for line in read_text(path).lower().splitlines())
    pairs = _read_csv_pairs(path, samples, photo_directory) if is_csv else _read_lfw_pairs(path, samples)
    if len(pairs) < 2:
        raise InvalidDataset(f"{path} lists fewer than two pairs; expected lines of {EXPECTED_FORMATS}")
    if len({pair.fold for pair in pairs}) > 1:
        return pairs
    return [replace(pair, fold=str(index * DEFAULT_FOLD_COUNT // len(pairs))) for index, pair in enumerate(pairs)]


def _read_csv_pairs(path: Path, samples: Sequence[Sample], photo_directory: Path) -> list[ListedPair]:
    samples_by_path = {_normalize_path(sample.path): sample for sample in samples}

    def find_sample(line_number: int, photo_name: str) -> Sample:
        sample = samples_by_path.get(_normalize_path(photo_directory / photo_name.replace("\\", "/")))
        if sample is None:
            raise InvalidDataset(
                f"{path}, line {line_number}: {photo_name} is not among the photos under {photo_directory}"
            )
        return sample

    records = list(read_table(path, ("probe",), ("reference",)))
    return [
        ListedPair(find_sample(line_number, cells["probe"]), find_sample(line_number, cells["reference"]), fold)
        for (line_number, cells), fold in zip(records, _parse_folds(path, records), strict=True)
    ]


def _parse_folds(path: Path, records: list[Record]) -> list[str]:
    """Return the fold of each record, normalized so that `1`, `01` and `1.0` are one fold."""
    folds = [normalize_text(cells.get("fold", "")).casefold() for _, cells in records]
    fold_numbers = [parse_integer(fold) for fold in folds]
    has_folds = any(folds)
    has_integer_folds = fold_numbers.count(None) < len(fold_numbers) / 2
    for (line_number, _), fold, number in zip(records, folds, fold_numbers, strict=True):
        if has_folds and not fold:
            raise InvalidDataset(f"{path}, line {line_number}: the fold is empty; set it for every pair, or for none")
        if has_integer_folds and number is None:
            raise InvalidDataset(f"{path}, line {line_number}: the fold must be an integer like the rest, got {fold!r}")
    return [fold if number is None else str(number) for fold, number in zip(folds, fold_numbers, strict=True)]


def _normalize_path(path: Path) -> str:
    return unicodedata.normalize("NFC", os.path.abspath(path))


def _are_integers(*cells: str) -> bool:
    return all(parse_integer(cell) is not None for cell in cells)


def _index_by_photo_number(samples: Sequence[Sample]) -> dict[tuple[str, int | None], list[Sample]]:
    """Group `samples` by subject id and by the number at the end of the file name's stem."""
    samples_by_number: dict[tuple[str, int | None], list[Sample]] = {}
    for sample in samples:
        if match := re.search(r"\d+$", sample.path.stem):
            samples_by_number.setdefault((sample.subject_id, int(match[0])), []).append(sample)
    return samples_by_number


def _read_lfw_pairs(path: Path, samples: Sequence[Sample]) -> list[ListedPair]:
    """Parse lines of `subject n m` or `subject n other_subject m`. Photo `n` is the reference and `m` the probe."""
    samples_by_number = _index_by_photo_number(samples)
    subject_ids = {sample.subject_id for sample in samples}

    def find_sample(line_number: int, subject: str, photo_number: str) -> Sample:
        location = f"{path}, line {line_number}"
        subject_id = subject if subject in subject_ids else strip_zero_fraction(subject)
        if subject_id not in subject_ids:
            raise InvalidDataset(f"{location}: the dataset has no subject {subject!r}; ids are case-sensitive")
        matches = samples_by_number.get((subject_id, parse_integer(photo_number)), [])
        if len(matches) != 1:
            raise InvalidDataset(
                f"{location}: expected 1 photo of {subject!r} numbered {photo_number!r}, found {len(matches)}"
            )
        return matches[0]

    pairs: list[ListedPair] = []
    for line_number, cells in read_rows(path):
        # A spreadsheet pads the shorter rows with empty cells.
        fields = "\t".join(map(normalize_text, cells)).strip("\t").split("\t")
        match fields:
            case [subject, first, second] if subject in subject_ids or _are_integers(first, second):
                probe = find_sample(line_number, subject, second)
            case [subject, first, other_subject, second] if subject in subject_ids or _are_integers(first, second):
                probe = find_sample(line_number, other_subject, second)
            case _ if not pairs and (fields[0] not in subject_ids or "".join(fields).isdecimal()):
                continue  # A title, a heading row, or the counts on the first line of LFW's file.
            case _:
                raise InvalidDataset(f"{path}, line {line_number}: expected {EXPECTED_FORMATS}")
        pairs.append(ListedPair(probe, find_sample(line_number, subject, first), fold=""))
    return pairs
