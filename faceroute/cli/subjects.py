"""The commands that manage enrolled subjects: the `subjects` group, and `unlock`."""

from collections.abc import Iterator
from typing import get_args

import click

from faceroute.cli import CommandError, options
from faceroute.cli.output import format_count, format_utc, print_json, print_json_array, print_table, printable
from faceroute.gallery.opening import open_gallery
from faceroute.gallery.records import Subject, SubjectState

PAGE_SIZE = 1000


def _parse_fields(context: click.Context, parameter: click.Parameter, assignments: tuple[str, ...]) -> dict[str, str]:
    fields = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise click.BadParameter(f"expected KEY=VALUE, such as department=Sales, got {assignment!r}")
        fields[key] = value
    return fields


subject_id_argument = click.argument("subject_id", metavar="ID")
display_name_option = click.option("--name", "display_name", metavar="NAME", help="The subject's display name.")
fields_option = click.option(
    "--field",
    "fields",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_fields,
    help="A custom field, such as `department=Sales`. It may be repeated.",
)


@click.group("subjects")
def manage_subjects() -> None:
    """List, edit, suspend and erase enrolled subjects."""


@manage_subjects.command("list")
@click.argument("query", metavar="[TEXT]", default="")
@click.option("--state", type=click.Choice(get_args(SubjectState)), help="List only the subjects in this state.")
@options.as_json
def list_subjects(query: str, state: SubjectState | None, as_json: bool) -> None:
    """List the enrolled subjects.

    With TEXT, it lists those whose id or name contains every word of it, ignoring case and accents.
    """
    if as_json:
        print_json_array(subject.as_dict() for subject in _iterate_subjects(query, state))
    else:
        subjects = list(_iterate_subjects(query, state))
        _print_subjects(subjects, format_count(len(subjects), "subject"))


@manage_subjects.command("show")
@subject_id_argument
@options.as_json
def show_subject(subject_id: str, as_json: bool) -> None:
    """Show a subject's state, photo count, failed attempts and duplicate enrolments."""
    with open_gallery(create=False) as gallery:
        subject = gallery.subject(subject_id)
    if as_json:
        print_json(subject.as_dict())
    else:
        _print_subjects([subject])


@manage_subjects.command("describe")
@subject_id_argument
@display_name_option
@fields_option
def update_subject(subject_id: str, display_name: str | None, fields: dict[str, str]) -> None:
    """Set a subject's display name or custom fields. An empty value removes one."""
    with open_gallery(create=False) as gallery:
        _print_subjects([gallery.describe(subject_id, display_name, fields)])


@manage_subjects.command("suspend")
@subject_id_argument
def suspend_subject(subject_id: str) -> None:
    """Stop a subject from matching, but keep their photos."""
    with open_gallery(create=False) as gallery:
        _print_subjects([gallery.suspend(subject_id)])


@manage_subjects.command("resume")
@subject_id_argument
def resume_subject(subject_id: str) -> None:
    """End a subject's suspension."""
    with open_gallery(create=False) as gallery:
        _print_subjects([gallery.resume(subject_id)])


@manage_subjects.command("erase")
@subject_id_argument
@click.option("--yes", "is_confirmed", is_flag=True, help="Do not ask for confirmation.")
def erase_subject(subject_id: str, is_confirmed: bool) -> None:
    """Permanently erase a subject's photos, templates and decisions.

    Earlier backups still contain them. If you decline the confirmation, the exit status is 2.
    """
    with open_gallery(create=False) as gallery:
        if not is_confirmed:
            _confirm_erasure(subject_id, gallery.subject(subject_id).photos)
        linked_ids = gallery.erase(subject_id)
    click.echo(f"Erased {printable(subject_id)}. Earlier backups still hold them.")
    for linked_id in linked_ids:
        click.echo(f"The same face seems to be still enrolled as {printable(linked_id)}.")


def _confirm_erasure(subject_id: str, photo_count: int) -> None:
    prompt = f"Erase {subject_id!r}, who has {format_count(photo_count, 'photo')}? It cannot be undone"
    try:
        click.confirm(prompt, abort=True, err=True)
    except click.Abort:
        raise CommandError("nobody was erased; answer y, or pass --yes") from None


def _iterate_subjects(query: str, state: SubjectState | None) -> Iterator[Subject]:
    with open_gallery(create=False) as gallery:
        page = gallery.find(query, state).subjects
        while page:
            yield from page
            page = gallery.find(query, state, page[-1].id, PAGE_SIZE).subjects


def _print_subjects(subjects: list[Subject], title: str = "") -> None:
    rows = [["Id", "State", "Photos", "Enrolled", "Failures", "Looks like", "Name", "Fields"]]
    for subject in subjects:
        rows.append(
            [
                subject.id,
                _format_state(subject),
                str(subject.photos),
                format_utc(subject.created),
                str(subject.failed_attempts),
                ", ".join(subject.look_alikes),
                subject.name or "",
                ", ".join(f"{key}={value}" for key, value in subject.fields.items()),
            ]
        )
    print_table(rows, title)


def _format_state(subject: Subject) -> str:
    if subject.damaged:
        return "damaged"
    if subject.suspended:
        return "suspended"
    if subject.needs_photos:
        return "needs photos"
    if subject.locked_until:
        return f"locked until {format_utc(subject.locked_until)}"
    return "active"


@click.command("unlock")
@click.option("--subject", "subject_id", metavar="ID", help="The subject to unlock.")
@click.option("--key", "key_name", metavar="NAME", help="The name of the API key to unlock.")
def clear_attempts(subject_id: str | None, key_name: str | None) -> None:
    """Clear the failed attempts of a subject, an API key or both."""
    if subject_id is None and key_name is None:
        raise click.UsageError("pass --subject or --key")
    with open_gallery(create=False) as gallery:
        gallery.clear_attempts(subject_id, key_name)
    click.echo("Cleared the failed attempts.")
