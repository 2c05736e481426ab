"""Read the subjects of a bulk enrolment: one subdirectory per subject, one directory of ID.jpg, or a CSV file."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from faceroute.datasets.ids import resolve_ids
from faceroute.datasets.photos import (
    PHOTO_NAME_PATTERN,
    SYSTEM_DIRECTORY_PREFIXES,
    list_photos,
    read_dataset,
    resolve_photo_path,
)
from faceroute.datasets.tables import (
    Record,
    normalize_heading,
    normalize_headings,
    normalize_text,
    read_rows,
    read_table,
)
from faceroute.errors import InvalidDataset

PHOTO_HEADING = re.compile(
    r"(^|_)(path|file|filename|image|photo|picture|foto|headshot)(_?(file|path|name|filename))*$"
)
SUBJECT_HEADING = re.compile(r"person|subject|identity|label")
ID_HEADING = re.compile(r"((employee|staff|person|subject|user|member|student|badge|personnel)_?)?(id|no\.?|number|#)")
NAME_HEADING = re.compile(r"((full|display|employee|staff|person)_?)?name")
#: These may number the rows, so any more specific id heading has priority.
GENERIC_ID_HEADINGS = ("id", "no", "no.", "number", "#")
#: Release 0.3.0 took the id from the first of these columns that a list had.
PREVIOUS_ID_HEADINGS = ("person", "subject", "identity", "person_id", "subject_id", "name", "label", "id")
CAMERA_FILE_NAME = re.compile(r"(IMG|DSC[FN]?|PXL)[_-]?\d")


@dataclass
class SubjectEntry:
    """The photos, display name and custom fields that a list gives for one subject."""

    photos: list[Path] = field(default_factory=list)
    name: str | None = None
    fields: dict[str, str] = field(default_factory=dict)
    #: Other ids under which an earlier import of the same rows may have stored this subject.
    previous_ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Columns:
    """The headings of a CSV file's id, display name and photo columns. None means that the column is detected."""

    id: str | None = None
    name: str | None = None
    photo: str | None = None


@dataclass
class SubjectList:
    """The result of `read_subject_list`."""

    #: Keyed by subject id.
    subjects: dict[str, SubjectEntry] = field(default_factory=dict)
    #: Skipped inputs, as (subject id or None, reasons).
    skipped: list[tuple[str | None, list[str]]] = field(default_factory=list)


def read_subject_list(path: Path, columns: Columns, normalize_id: Callable[[str], str]) -> SubjectList:
    """Return the subjects in the directory or CSV file at `path`.

    `columns` overrides the detection of a CSV file's columns. `normalize_id` returns the canonical form of an id, so
    that two spellings of it are one subject.

    Raises `InvalidDataset` if the list is unreadable or empty, or if its ids or columns are ambiguous.
    """
    if path.is_file() and not PHOTO_NAME_PATTERN.search(path.name):
        return _read_csv(path, columns, normalize_id)
    subject_list = SubjectList()
    photo_paths = list_photos(path) if path.is_dir() else []
    if photo_paths and all(photo_path.parent == path for photo_path in photo_paths):
        labelled_photos = _label_by_file_name(path, photo_paths)
    else:
        labelled_photos = [(sample.subject_id, sample.path) for sample in read_dataset(path)]
        subject_list.skipped = _list_skipped_entries(path, photo_paths)
    for subject_id, photo_path in labelled_photos:
        subject_list.subjects.setdefault(normalize_id(subject_id), SubjectEntry()).photos.append(photo_path)
    return subject_list


def _label_by_file_name(directory: Path, photo_paths: list[Path]) -> list[tuple[str, Path]]:
    """Return (subject id, path) for each photo of a flat `directory`, where a file's stem is the subject id."""
    stems = sorted({photo_path.stem for photo_path in photo_paths}, key=lambda stem: (len(stem), stem))
    if len(photo_paths) > 1 and (_are_sequence_numbers(stems) or all(map(CAMERA_FILE_NAME.match, stems))):
        raise InvalidDataset(
            f"the file names in {directory} are only sequence numbers, so the photos may all show one subject; pass "
            "that subject's ID and the directory, or use one subdirectory per subject or a CSV file"
        )
    return [(unicodedata.normalize("NFC", photo_path.stem), photo_path) for photo_path in photo_paths]


def _list_skipped_entries(directory: Path, photo_paths: list[Path]) -> list[tuple[str | None, list[str]]]:
    """Return the subdirectories of `directory` that have no photos, and the photos outside any subdirectory."""
    skipped: list[tuple[str | None, list[str]]] = []
    names_with_photos = {photo_path.relative_to(directory).parts[0] for photo_path in photo_paths}
    for entry in sorted(directory.iterdir()):
        if (
            entry.is_dir()
            and entry.name not in names_with_photos
            and not entry.name.startswith(SYSTEM_DIRECTORY_PREFIXES)
        ):
            skipped.append((entry.name, [f"{entry} holds no photos"]))
    unlabelled_paths = [photo_path for photo_path in photo_paths if photo_path.parent == directory]
    if unlabelled_paths:
        skipped.append((None, [f"{photo_path} is not in a person's folder" for photo_path in unlabelled_paths]))
    return skipped


def _are_sequence_numbers(ids: list[str]) -> bool:
    """Return whether `ids` are the consecutive integers from 0 or from 1."""
    numbers = [str(number) for number in range(len(ids) + 1)]
    return ids in (numbers[:-1], numbers[1:])


def _read_csv(path: Path, columns: Columns, normalize_id: Callable[[str], str]) -> SubjectList:
    id_column, name_column, photo_column = _select_columns(path, columns)
    records = list(read_table(path, (id_column,), (photo_column,), nullable_columns={photo_column}))
    subject_ids = _resolve_record_ids(path, records, id_column, normalize_id)
    if name_column and not columns.id and _are_sequence_numbers(subject_ids):
        name_counts = Counter(normalize_text(cells[name_column]) for _, cells in records)
        if any(count > 1 for name, count in name_counts.items() if name):
            raise InvalidDataset(
                f"{path}: the column {id_column!r} contains row numbers and some names are repeated; select the "
                f"column that identifies subjects with --id-column {id_column} or --id-column {name_column}"
            )

    subject_list = SubjectList()
    subject_ids_by_photo: dict[Path, str] = {}
    recorded_previous_ids: set[tuple[str, str]] = set()
    for (line_number, cells), subject_id in zip(records, subject_ids, strict=True):
        previous_id = _get_previous_id(cells)
        del cells[id_column]
        photo_name = cells.pop(photo_column)
        if not photo_name:
            subject_list.skipped.append((subject_id, [f"line {line_number} names no photo"]))
            continue
        entry = subject_list.subjects.setdefault(subject_id, SubjectEntry())
        photo_path = resolve_photo_path(path.parent, photo_name)
        if photo_path not in subject_ids_by_photo:
            subject_ids_by_photo[photo_path] = subject_id
            entry.photos.append(photo_path)
        elif subject_ids_by_photo[photo_path] != subject_id:
            raise InvalidDataset(
                f"{path}, line {line_number}: {photo_name} is also listed for {subject_ids_by_photo[photo_path]!r}"
            )
        if previous_id not in ("", subject_id) and (subject_id, previous_id) not in recorded_previous_ids:
            recorded_previous_ids.add((subject_id, previous_id))
            entry.previous_ids.append(previous_id)
        _merge_details(entry, cells, name_column)
    if not subject_list.subjects and not subject_list.skipped:
        raise InvalidDataset(f"{path} contains no labelled photos")
    return subject_list


def _resolve_record_ids(
    path: Path, records: list[Record], id_column: str, normalize_id: Callable[[str], str]
) -> list[str]:
    """Return the subject id of each of `records`."""
    spellings = [normalize_id(cells[id_column]) for _, cells in records]
    first_locations: dict[str, str] = {}
    for (line_number, _), spelling in zip(records, spellings, strict=True):
        first_locations.setdefault(spelling, f"{path}, line {line_number}")
    subject_ids = resolve_ids(first_locations)
    return [subject_ids[spelling] for spelling in spellings]


def _get_previous_id(cells: Mapping[str, str]) -> str:
    for heading in PREVIOUS_ID_HEADINGS:
        if heading in cells:
            return normalize_text(cells[heading])
    return ""


def _merge_details(entry: SubjectEntry, cells: Mapping[str, str], name_column: str | None) -> None:
    """Add one row's display name and custom fields to `entry`. Values from earlier rows have priority."""
    values = {heading: normalize_text(cell) for heading, cell in cells.items()}
    name = values.pop(name_column, "") if name_column else ""
    entry.name = entry.name or name or None
    entry.fields = {heading: value for heading, value in values.items() if value} | entry.fields


def _select_columns(path: Path, columns: Columns) -> tuple[str, str | None, str]:
    """Return the headings of the id column, the display name column (None if absent) and the photo column."""
    requested = {column_type: normalize_heading(heading) for column_type, heading in asdict(columns).items() if heading}

    def is_heading_row(cells: list[str]) -> bool:
        headings = normalize_headings(cells)
        return all(_list_candidate_headings(headings, column_type, requested) for column_type in ("id", "photo"))

    heading_cells = next((cells for _, cells in read_rows(path, is_heading_row) if is_heading_row(cells)), None)
    if heading_cells is None:
        raise InvalidDataset(
            f"{path} needs a heading row with an id column and a photo column; "
            "select them with --id-column and --photo-column"
        )
    selected: dict[str, str] = {}
    for column_type in ("id", "name", "photo"):
        candidates = _list_candidate_headings(normalize_headings(heading_cells), column_type, requested)
        advice = f"select it with --{column_type}-column"
        if len(candidates) > 1:
            raise InvalidDataset(f"{path}: the {column_type} column could be {' or '.join(candidates)}; {advice}")
        if candidates:
            selected[column_type] = candidates[0]
        elif column_type in requested:
            raise InvalidDataset(
                f"{path}: the {column_type} column {requested[column_type]!r} does not exist; {advice}"
            )
    if selected.get("name") == selected["id"]:
        del selected["name"]
    return selected["id"], selected.get("name"), selected["photo"]


def _list_candidate_headings(headings: list[str], column_type: str, requested: Mapping[str, str]) -> list[str]:
    """Return the `headings` that could be the column of `column_type`, which is "id", "name" or "photo".

    `requested` maps a column type to the heading that the caller selected for it.
    """
    if column_type in requested:
        return [requested[column_type]] if requested[column_type] in headings else []
    unassigned_headings = [heading for heading in headings if heading not in requested.values()]
    if column_type == "photo":
        return [heading for heading in unassigned_headings if PHOTO_HEADING.search(heading)]
    # A subject column has priority over an id column, which may number the photos.
    patterns = [SUBJECT_HEADING, ID_HEADING, NAME_HEADING] if column_type == "id" else [NAME_HEADING]
    for pattern in patterns:
        matches = [heading for heading in unassigned_headings if pattern.fullmatch(heading)]
        if matches:
            specific_matches = [heading for heading in matches if heading not in GENERIC_ID_HEADINGS]
            return specific_matches or matches
    return []
