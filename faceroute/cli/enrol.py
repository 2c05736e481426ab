"""The `enrol` command."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from faceroute.cli import options
from faceroute.cli.options import resolve_liveness_check
from faceroute.cli.output import format_count, print_json, printable
from faceroute.cli.subjects import display_name_option, fields_option
from faceroute.datasets.photos import PHOTO_NAME_PATTERN, list_photos
from faceroute.datasets.subject_lists import Columns, SubjectList, read_subject_list
from faceroute.errors import InvalidSubject
from faceroute.gallery.gallery import Gallery
from faceroute.gallery.imports import EnrolOutcome, import_subjects
from faceroute.gallery.opening import open_gallery
from faceroute.gallery.store import validate_subject_id
from faceroute.training.progress import Progress

PARTIAL_ENROLMENT_EXIT_STATUS = 3


@click.command("enrol")
@click.argument("subject_id", metavar="[ID", required=False)
@click.argument("photo_paths", metavar="PHOTO...]", nargs=-1, type=options.PATH)
@click.option(
    "--from",
    "list_path",
    metavar="DATA",
    type=options.PATH,
    help="Enrol every subject in DATA: a directory with one subdirectory per subject, a directory of ID.jpg files, or "
    "a CSV file of ids and photos, whose other columns become custom fields.",
)
@click.option("--id-column", metavar="HEADING", help="The CSV column of subject ids.  [default: detected]")
@click.option("--name-column", metavar="HEADING", help="The CSV column of display names.  [default: detected]")
@click.option("--photo-column", metavar="HEADING", help="The CSV column of photo paths.  [default: detected]")
@display_name_option
@fields_option
@click.option("--replace", is_flag=True, help="Replace each subject's earlier photos instead of adding to them.")
@click.option("--include-erased", is_flag=True, help="With `--from`, enrol erased subjects again instead of stopping.")
@options.bundle
@options.fmr
@options.liveness
@options.scheduler
@options.as_json
def enrol_subjects(
    subject_id: str | None,
    photo_paths: tuple[Path, ...],
    list_path: Path | None,
    id_column: str | None,
    name_column: str | None,
    photo_column: str | None,
    display_name: str | None,
    fields: dict[str, str],
    replace: bool,
    include_erased: bool,
    bundle_name: str | None,
    fmr: float | None,
    liveness_name: str | None,
    as_json: bool,
) -> None:
    """Add photos of one subject, or of many, to the gallery.

    The first enrolment creates the gallery. A PHOTO may be a directory. Photos that a subject already has are skipped,
    so an interrupted run can be repeated. A new photo of an enrolled subject must pass the same checks as
    `verify --subject`. The spelling `enroll` also works.

    The exit status is 0 if every photo is enrolled, 2 for an error, and 3 if any photo or subject was left out. Each of
    those is listed with its reason.
    """
    open_configured_gallery = partial(
        open_gallery, bundle=bundle_name, fmr=fmr, liveness=resolve_liveness_check(liveness_name)
    )
    if subject_id is not None and photo_paths and not list_path:
        if PHOTO_NAME_PATTERN.search(subject_id) and Path(subject_id).is_file():
            raise click.UsageError(f"the subject's ID comes first, and {subject_id} is a photo")
        photos = _expand_directories(photo_paths)
        with open_configured_gallery() as gallery:
            enrolment = gallery.enrol(subject_id, photos, replace, name=display_name, fields=fields)
        outcomes = [EnrolOutcome.from_enrolment(enrolment)]
    elif list_path and subject_id is None and display_name is None:
        subject_list = read_subject_list(list_path, Columns(id_column, name_column, photo_column), _normalize_id)
        for entry in subject_list.subjects.values():
            entry.fields |= fields
        with open_configured_gallery() as gallery:
            outcomes = _import_subject_list(gallery, subject_list, replace, include_erased)
    else:
        raise click.UsageError("pass either an ID and its photos, or --from without an ID or --name")
    if as_json:
        print_json([asdict(outcome) for outcome in outcomes])
    else:
        for outcome in outcomes:
            _print_notices(outcome)
        click.echo(_format_summary(outcomes))
    sys.exit(PARTIAL_ENROLMENT_EXIT_STATUS if any(outcome.dropped for outcome in outcomes) else 0)


def _expand_directories(paths: Iterable[Path]) -> list[Path]:
    photo_paths = []
    for path in paths:
        photo_paths += list_photos(path) if path.is_dir() else [path]
    return photo_paths


def _normalize_id(subject_id: str) -> str:
    """Return the canonical form of `subject_id`. An invalid id is unchanged, so that only its own enrolment fails."""
    try:
        return validate_subject_id(subject_id)
    except InvalidSubject:
        return subject_id


def _import_subject_list(
    gallery: Gallery, subject_list: SubjectList, replace: bool, include_erased: bool
) -> list[EnrolOutcome]:
    """Enrol `subject_list`, and return the outcomes of its subjects followed by those of its skipped inputs."""

    def track_progress(outcomes: Iterator[EnrolOutcome]) -> Iterable[EnrolOutcome]:
        return Progress(visible=True).track_items(outcomes, len(subject_list.subjects), "Enrolling")

    outcomes = import_subjects(
        gallery,
        subject_list.subjects,
        replace_photos=replace,
        include_erased=include_erased,
        track_progress=track_progress,
    )
    return outcomes + [EnrolOutcome(subject_id, dropped=reasons) for subject_id, reasons in subject_list.skipped]


def _print_notices(outcome: EnrolOutcome) -> None:
    notices = [f"left out {reason}" if outcome.enrolled else f"REFUSED: {reason}" for reason in outcome.dropped]
    notices += [f"seems to be enrolled as {duplicate_id} too" for duplicate_id in outcome.look_alikes]
    if outcome.listed_as:
        notices.append(f"is listed as {outcome.listed_as}, and keeps the id under which they are enrolled")
    for notice in notices:
        click.echo(printable(f"{outcome.subject or 'nobody'}: {notice}"))


def _format_summary(outcomes: list[EnrolOutcome]) -> str:
    successes = [outcome for outcome in outcomes if outcome.enrolled]
    added_count = sum(outcome.added for outcome in successes)
    duplicate_count = sum(outcome.duplicates for outcome in successes)
    rejected_count = sum(not outcome.enrolled for outcome in outcomes if outcome.subject)
    if len(successes) == 1:
        summary = f"Enrolled {printable(successes[0].subject or '')}"
    else:
        summary = f"Enrolled {format_count(len(successes), 'subject')}"
    summary += f": {format_count(added_count, 'photo')} added"
    if duplicate_count:
        summary += f", {duplicate_count:,} already there"
    if rejected_count:
        summary += f", {format_count(rejected_count, 'subject')} refused"
    return summary
