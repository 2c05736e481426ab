"""The commands that maintain a gallery: its status, bundle, backups, integrity and master key."""

import sys
from pathlib import Path

import click

from faceroute.cli import options
from faceroute.cli.output import format_count, print_json, print_styled, printable
from faceroute.gallery.adaptation import MIN_SUBJECTS
from faceroute.gallery.backup import backup, restore
from faceroute.gallery.opening import open_gallery
from faceroute.gallery.records import Corruption, Status
from faceroute.runtime import files
from faceroute.terminal import show_progress_bar

CORRUPTION_EXIT_STATUS = 3

leave_behind_option = click.option(
    "--leave-behind",
    is_flag=True,
    help="Switch even if the bundle can use none of a subject's stored photos. That subject then needs new photos.",
)


@click.command("status")
@options.as_json
def show_status(as_json: bool) -> None:
    """Show the gallery's size, bundle and measured false-match rate.

    It also reports a newer shipped bundle, and an unfinished `move` or `rotate-key`.

    The exit status is 0, or 2 for an error, or 3 if it encounters corrupt data. Only `check` reads all the data.
    """
    with open_gallery(create=False) as gallery:
        status = gallery.status(query_hub=True)
    _print_status(status, as_json)
    sys.exit(CORRUPTION_EXIT_STATUS if status.damaged else 0)


def _print_status(status: Status, as_json: bool) -> None:
    if as_json:
        print_json(status.as_dict())
        return
    click.echo(f"{format_count(status.subjects, 'subject')} on the bundle {status.bundle_name} ({status.bundle})")
    _print_corruptions(status.damaged)
    if status.changing_key:
        click.echo("A change of the master key is unfinished. Finish it with: faceroute rotate-key")
    if status.refreshed_from:
        click.echo(f"Refreshed from {status.refreshed_from}")
    click.echo(status.site or f"The gallery measures its own false-match rate from {MIN_SUBJECTS} subjects on.")
    if status.moving_to:
        click.echo(f"Moving to {status.moving_to}, with {format_count(status.pending, 'subject')} to go")
        click.echo("If the move was interrupted, finish it with: faceroute move")
        return
    if upgrade_notice := status.format_upgrade_notice():
        click.echo(upgrade_notice)
    if status.previous:
        click.echo(f"Return to {status.previous} with: faceroute rollback")


@click.command("move")
@click.argument("bundle_name", metavar="[BUNDLE]", required=False)
@leave_behind_option
@options.as_json
def migrate_gallery(bundle_name: str | None, leave_behind: bool, as_json: bool) -> None:
    """Migrate the gallery to another bundle, while the service keeps running.

    BUNDLE is `default`, `offline` or a bundle's directory. Without it, an interrupted migration resumes.
    """
    with open_gallery(create=False) as gallery, show_progress_bar("Creating templates") as progress:
        status = gallery.move(bundle_name, leave_behind=leave_behind, progress=progress)
    _print_status(status, as_json)


@click.command("rollback")
@leave_behind_option
@options.as_json
def roll_back_gallery(leave_behind: bool, as_json: bool) -> None:
    """Return to the previous bundle, or cancel an unfinished migration.

    Enrolments and erasures since the migration are kept.
    """
    with open_gallery(create=False) as gallery, show_progress_bar("Creating templates") as progress:
        status = gallery.roll_back(leave_behind=leave_behind, progress=progress)
    _print_status(status, as_json)


@click.command("refresh")
@click.option(
    "--out",
    "output_directory",
    type=options.PATH,
    metavar="DIRECTORY",
    help="Also write the new bundle to this directory.",
)
@options.as_json
def refit_gallery(output_directory: Path | None, as_json: bool) -> None:
    """Fit the classical routes to the enrolled subjects, and migrate to the result."""
    with open_gallery(create=False) as gallery, show_progress_bar("Refreshing") as progress:
        status = gallery.refresh(output_directory, progress=progress)
    _print_status(status, as_json)


@click.command("backup")
@click.argument("backup_path", metavar="FILE", type=options.FILE)
def write_backup(backup_path: Path) -> None:
    """Write the gallery, API keys and ledger to one file.

    The service can keep running. FILE does not contain the master key, which is needed to restore it.

    The exit status is 0, or 2 for an error, or 3 if the gallery, and therefore the backup, contains corrupt data.
    """
    corruptions = backup(backup_path)
    click.echo(f"Wrote {click.format_filename(backup_path)}. Restoring it needs the master key; keep that elsewhere.")
    _print_corruptions(corruptions)
    sys.exit(CORRUPTION_EXIT_STATUS if corruptions else 0)


@click.command("restore")
@click.argument("backup_path", metavar="FILE", type=options.FILE)
@click.option(
    "--replace",
    is_flag=True,
    help="Replace the current contents of the database. Its erasures, suspensions and revocations are applied again.",
)
def restore_backup(backup_path: Path, replace: bool) -> None:
    """Restore the database from a backup file.

    It needs the master key that the backup was made with. Without `--replace`, the database must be empty.
    """
    report = restore(backup_path, replace=replace)
    click.echo(f"Restored {click.format_filename(backup_path)}.")
    names_by_action = {
        "Subjects erased again": report.erased_subjects,
        "Subjects suspended again": report.suspended_subjects,
        "API keys revoked again": report.revoked_keys,
        "Routes suspended again": report.suspended_routes,
    }
    for action, names in names_by_action.items():
        if names:
            click.echo(printable(f"{action} ({len(names)}): {', '.join(names)}"))
    if report.reencrypted:
        click.echo("The backup is under an earlier master key. The restored gallery is under the current one.")
    if replace:
        click.echo("Enrolments, photo replacements and API keys from after the backup are gone; repeat those you need.")
    else:
        click.echo("The database was empty. Repeat any erasure, suspension or revocation made since the backup.")


@click.command("check")
@click.option("--repair", is_flag=True, help="Recreate corrupt templates from the stored photos.")
@click.option(
    "--erase-lost",
    "erase_unrecoverable",
    is_flag=True,
    help="Erase the subjects who cannot be repaired, so that they can be enrolled again.",
)
@options.as_json
def check_gallery(repair: bool, erase_unrecoverable: bool, as_json: bool) -> None:
    """Read all of the gallery's stored data, and report any corruption.

    The exit status is 0 if all data is intact, 2 for an error and 3 if corruption remains.
    """
    with open_gallery(create=False) as gallery, show_progress_bar("Checking") as progress:
        corruptions = gallery.check(repair, erase_unrecoverable, progress)
    if as_json:
        print_json([corruption.as_dict() for corruption in corruptions])
    elif corruptions:
        _print_corruptions(corruptions)
    else:
        click.echo("All stored data is intact.")
    sys.exit(CORRUPTION_EXIT_STATUS if corruptions else 0)


def _print_corruptions(corruptions: list[Corruption]) -> None:
    for corruption in corruptions:
        if corruption.repairable:
            remedy = "run `faceroute check --repair`"
        elif corruption.number:  # The row id of the affected subject.
            remedy = "restore a backup, or run `faceroute check --erase-lost` and enrol them again"
        else:
            remedy = "restore a backup"
        print_styled(printable(f"DAMAGED {corruption}; {remedy}"), color="red")


@click.command("rotate-key")
def rotate_master_key() -> None:
    """Change the gallery's master key, while the service keeps running.

    If it is interrupted, run it again. Earlier backups still need the old key.
    """
    with open_gallery(create=False) as gallery, show_progress_bar("Re-encrypting subject keys") as progress:
        gallery.rotate_master_key(progress)
    click.echo("The gallery is under the new master key; keep a copy of it. Earlier backups need the old one.")


@click.command("clear-cache")
def clear_cache() -> None:
    """Delete the features that `train`, `evaluate` and `compare` have cached."""
    click.echo(f"Deleted {files.clear_cache() / 1e6:,.1f} MB of cached features.")
