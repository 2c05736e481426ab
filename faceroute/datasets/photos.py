"""Read a dataset of labelled photos from a directory with one subdirectory per subject, or from a CSV file."""

import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from faceroute.datasets.ids import resolve_ids
from faceroute.datasets.tables import normalize_text, read_table
from faceroute.errors import InvalidDataset

#: The directory of the ORL faces that ship with the package.
SAMPLE_FACES = Path(__file__).parents[1] / "data" / "orl"
# JPEG XL and JPEG 2000 cannot be decoded. They are included so that they are reported as unreadable photos.
PHOTO_NAME_PATTERN = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|png|webp|avif|hei[cf]|hif|bmp|tiff?|gif|p[gnp]m|jxl|jp2)$", re.IGNORECASE
)
SYSTEM_DIRECTORY_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
ROLES = ("fit", "calibration", "selector", "held_out")
PATH_HEADINGS = ("path", "file", "filename", "file_name", "image", "photo")
SUBJECT_HEADINGS = ("person", "subject", "identity", "person_id", "subject_id", "name", "label", "id")
EXPECTED_LAYOUT = "expected a directory with one subdirectory per subject, or a CSV file"


@dataclass(frozen=True)
class Sample:
    """One labelled photo of a dataset."""

    path: Path
    subject_id: str
    #: The data source, such as a camera. Impostor pairs are drawn within a source, because photos from different
    #: cameras are too easy to distinguish.
    source: str = ""
    #: One of `ROLES`, or empty if training assigns the role.
    role: str = ""
    #: The remaining columns of the CSV file, as (heading, value).
    labels: tuple[tuple[str, str], ...] = ()

    @property
    def group(self) -> str:
        """The value of the `group` column, or an empty string."""
        return dict(self.labels).get("group", "")


def read_dataset(path: Path) -> list[Sample]:
    """Return the samples of the directory or CSV file at `path`, sorted by subject id and then by photo path.

    Raises `InvalidDataset` if `path` does not exist, is malformed or contains no labelled photos.
    """
    if not path.exists():
        raise InvalidDataset(f"{path} does not exist")
    if PHOTO_NAME_PATTERN.search(path.name) and path.is_file():
        raise InvalidDataset(f"{path} is one photo; {EXPECTED_LAYOUT}")
    samples = _read_directory(path) if path.is_dir() else _read_csv(path)
    if not samples:
        raise InvalidDataset(f"{path} contains no labelled photos; {EXPECTED_LAYOUT}")
    # The order must not depend on the file system or on the row order of a spreadsheet.
    return sorted(samples, key=lambda sample: (sample.subject_id, _get_natural_sort_key(sample.path)))


def read_multi_subject_dataset(path: Path) -> list[Sample]:
    """Return `read_dataset(path)`, with directory names resolved by `resolve_ids`.

    Also raises `InvalidDataset` if `path` is one level above the dataset, which would be read as a single subject.
    """
    samples = read_dataset(path)
    if not path.is_dir():
        return samples
    directory_chains = [sample.path.relative_to(path).parts[:-1] for sample in samples]
    first_level_names = {chain[0] for chain in directory_chains}
    second_level_names = {chain[1] for chain in directory_chains if len(chain) > 1}
    if len(first_level_names) == 1 and len(second_level_names) > 1:
        raise InvalidDataset(
            f"{path} contains one subject, {samples[0].subject_id!r}; if its subdirectories are the subjects, "
            f"pass {path / directory_chains[0][0]}"
        )
    subject_ids = resolve_ids({sample.subject_id: str(path / sample.subject_id) for sample in samples})
    return [replace(sample, subject_id=subject_ids[sample.subject_id]) for sample in samples]


def list_photos(directory: Path) -> list[Path]:
    """Return the sorted paths of the photos at any depth under `directory`, except hidden and system files.

    A direct subdirectory may be a symbolic link. A broken link is included, so that it is reported as unreadable.
    """

    def is_photo(path: Path) -> bool:
        if not PHOTO_NAME_PATTERN.search(path.name):
            return False
        if not path.is_file() and path.exists():
            return False
        return not any(name.startswith(SYSTEM_DIRECTORY_PREFIXES) for name in path.relative_to(directory).parts)

    photo_paths: list[Path] = []
    for entry in directory.iterdir():
        photo_paths.extend(filter(is_photo, [entry, *entry.rglob("*")]))
    return sorted(photo_paths)


def resolve_photo_path(directory: Path, photo_name: str) -> Path:
    """Return the path of `photo_name`, a table cell with slashes or backslashes, relative to `directory`.

    Both Unicode forms are tried, because macOS stores file names in NFD and keyboards produce NFC. If no form
    exists, the name is used as written.
    """
    name = photo_name.replace("\\", "/")
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    candidates = [directory / spelling for spelling in spellings]
    return next(filter(os.path.exists, candidates), candidates[0])


def _get_natural_sort_key(path: Path) -> list[str]:
    return [token.zfill(20) if token.isdigit() else token for token in re.split(r"(\d+)", str(path))]


def _read_directory(directory: Path) -> list[Sample]:
    samples = []
    for path in list_photos(directory):
        components = path.relative_to(directory).parts
        if len(components) > 1:
            samples.append(Sample(path, unicodedata.normalize("NFC", components[0])))
    return samples


def _read_csv(path: Path) -> list[Sample]:
    rows = []
    first_locations: dict[str, str] = {}
    for line_number, raw_cells in read_table(path, PATH_HEADINGS, SUBJECT_HEADINGS):
        location = f"{path}, line {line_number}"
        photo_name = raw_cells.pop("path")
        cells = {heading: normalize_text(cell) for heading, cell in raw_cells.items()}
        first_locations.setdefault(cells["person"], location)
        rows.append((location, photo_name, cells))
    for heading in ("source", "group"):
        _unify_spellings([cells for _, _, cells in rows if heading in cells], heading)
    subject_ids = resolve_ids(first_locations)

    samples: dict[Path, Sample] = {}
    for location, photo_name, cells in rows:
        subject_id = subject_ids[cells.pop("person")]
        source = cells.pop("source", "")
        role = re.sub("[ -]", "_", cells.pop("role", "").lower())
        if role and role not in ROLES:
            raise InvalidDataset(f"{location}: role must be one of {', '.join(ROLES)}, got {role!r}")
        photo_path = resolve_photo_path(path.parent, photo_name)
        first_sample = samples.setdefault(
            photo_path, Sample(photo_path, subject_id, source, role, tuple(cells.items()))
        )
        if first_sample.subject_id != subject_id:
            raise InvalidDataset(f"{location}: {photo_name} is also listed for {first_sample.subject_id!r}")
        if first_sample.source != source or first_sample.role != role:
            raise InvalidDataset(f"{location}: {photo_name} is also listed with another source or role")
    return list(samples.values())


def _unify_spellings(rows: list[dict[str, str]], heading: str) -> None:
    """Replace variants such as `lobby`, `Lobby` and `lobby.` in the column `heading` with the most frequent one."""

    def get_spelling_key(text: str) -> str:
        return unicodedata.normalize("NFKC", text).casefold().rstrip(".")

    counts = Counter(cells[heading] for cells in rows)
    ascending_spellings = sorted(counts, key=lambda text: (counts[text], text))
    most_frequent_spellings = {get_spelling_key(text): text for text in ascending_spellings}
    for cells in rows:
        cells[heading] = most_frequent_spellings[get_spelling_key(cells[heading])]
