"""The `keys` commands."""

from datetime import datetime
from typing import get_args

import click

import faceroute
from faceroute.cli import options
from faceroute.cli.output import print_json, print_table
from faceroute.gallery.records import RequiredLiveness, Role


@click.group("keys")
def manage_keys() -> None:
    """Create, list and revoke the service's API keys."""


@manage_keys.command("create")
@click.argument("name")
@click.option(
    "--role",
    type=click.Choice(get_args(Role)),
    default="verify",
    show_default=True,
    help="A `verify` key requests decisions on photos, and an `edge` key on the features of an edge device. An `admin` "
    "key also manages the gallery.",
)
@click.option("--scores", "can_see_scores", is_flag=True, help="Let a `verify` key see scores, routes and metrics.")
@click.option(
    "--liveness",
    "required_liveness",
    type=click.Choice(get_args(RequiredLiveness)),
    help="Require this liveness check for every probe that is sent with the key.  [default: none]",
)
def create_key(name: str, role: Role, can_see_scores: bool, required_liveness: RequiredLiveness | None) -> None:
    """Create an API key called NAME, and print it.

    Only its hash is stored, so it cannot be shown again.
    """
    with faceroute.open_gallery() as gallery:
        click.echo(gallery.keys.create(name, role, can_see_scores, required_liveness))


@manage_keys.command("list")
@options.as_json
def list_keys(as_json: bool) -> None:
    """List the names, roles and permissions of the API keys."""
    with faceroute.open_gallery() as gallery:
        callers = gallery.keys.list()
    if as_json:
        print_json([caller.as_dict() for caller in callers])
        return
    rows = [["name", "role", "scores", "liveness", "created"]]
    for caller in callers:
        can_see_scores = "yes" if caller.scores else "no"
        rows.append([caller.name, caller.role, can_see_scores, caller.liveness or "-", _format_date(caller.created)])
    print_table(rows)


@manage_keys.command("revoke")
@click.argument("name")
def revoke_key(name: str) -> None:
    """Revoke the API key called NAME, immediately and on every server."""
    with faceroute.open_gallery() as gallery:
        gallery.keys.revoke(name)
    click.echo(f"Revoked {name}.")


def _format_date(timestamp: float | None) -> str:
    return "-" if timestamp is None else datetime.fromtimestamp(timestamp).date().isoformat()
