"""The `edge` command."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import TextIO

import click

from faceroute.cli import options
from faceroute.cli.options import resolve_liveness_check
from faceroute.client import Client, ServiceError
from faceroute.edge.door import WINDOW_SECONDS, Door, Event, build_error_event
from faceroute.edge.frames import Source, open_source
from faceroute.errors import ModelUnavailable
from faceroute.quality.liveness import PASSIVE, Liveness

EXIT_STATUSES = {"match": 0, "identified": 0, "no_match": 1, "unknown": 1, "refused": 2, "unavailable": 2, "retake": 3}
SECONDS = click.FloatRange(0, 3600, min_open=True)


@click.command("edge")
@click.argument("source")
@click.option(
    "--server",
    "server_url",
    metavar="URL",
    envvar="FACEROUTE_SERVER",
    show_envvar=True,
    required=True,
    help="The server's URL, starting with `https://` or `http://`.",
)
@click.option(
    "--key",
    "api_key",
    metavar="KEY",
    envvar="FACEROUTE_EDGE_KEY",
    show_envvar=True,
    required=True,
    help="An API key with the `edge` role.",
)
@click.option("--badge", "claimed_id", metavar="ID", help="Verify this subject once, and exit.")
@click.option(
    "--badges",
    "claimed_id_file",
    type=click.File(encoding="utf-8-sig", errors="replace"),
    metavar="FILE",
    help="Verify the subject id on each line of this UTF-8 file or badge reader. `-` is standard input.",
)
@click.option(
    "--liveness",
    "liveness_name",
    metavar="NAME",
    help="The liveness check: `passive`, an installed plugin, or `MODULE:FUNCTION`.  [default: passive]",
)
@click.option("--no-liveness", is_flag=True, help="Run without a liveness check. A printed photo then opens the door.")
@options.search_rate
@click.option(
    "--window",
    "window_seconds",
    type=SECONDS,
    metavar="SECONDS",
    default=WINDOW_SECONDS,
    show_default=True,
    help="How long to wait for a better frame.",
)
@click.option(
    "--timeout",
    "timeout_seconds",
    type=SECONDS,
    metavar="SECONDS",
    default=5,
    show_default=True,
    help="How long to wait for the server's response.",
)
def run_edge_device(
    source: str,
    server_url: str,
    api_key: str,
    claimed_id: str | None,
    claimed_id_file: TextIO | None,
    liveness_name: str | None,
    no_liveness: bool,
    search_rate: float | None,
    window_seconds: float,
    timeout_seconds: float,
) -> None:
    """Run an edge device, which sends features instead of photos to the server.

    SOURCE is a video file, or a camera's number, device path or URL. Each event is printed as one line of JSON. Without
    `--badge` or `--badges`, the device identifies everyone who appears.

    The exit status is that of the last event: 0 for a match or an identification, 1 for no match or unknown, 2 for an
    error, and 3 for a retake or no event.
    """
    if liveness_name == "" or (liveness_name and no_liveness):
        raise click.UsageError("a printed photo would open this door; pass either --liveness NAME or --no-liveness")
    if claimed_id is not None and claimed_id_file:
        raise click.UsageError("pass either --badge or --badges")
    if not server_url.startswith(("http://", "https://")):
        raise click.UsageError("--server must start with https:// or http://")
    if not (api_key.isascii() and api_key.strip().isprintable()):
        raise click.UsageError("--key must contain only printable ASCII characters; copy it again")
    if math.isnan(window_seconds) or math.isnan(timeout_seconds):
        raise click.UsageError(f"--window and --timeout must be numbers, got {window_seconds} and {timeout_seconds}")
    liveness = None if no_liveness else _load_required_liveness_check(liveness_name or PASSIVE)
    exit_status = EXIT_STATUSES["retake"]
    with Client(server_url, api_key, timeout_seconds) as client:
        device = Door(client, liveness, window_seconds, search_rate)
        with closing(open_source(source)) as frames:
            _synchronize_bundle(device)
            for event in _iterate_events(device, frames, claimed_id, claimed_id_file):
                click.echo(json.dumps(event.as_dict()))
                exit_status = EXIT_STATUSES[event.decision]
    sys.exit(exit_status)


def _load_required_liveness_check(name: str) -> Liveness | None:
    try:
        return resolve_liveness_check(name)
    except ModelUnavailable as error:
        advice = "Without a liveness check a printed photo would open this door; to accept that, pass --no-liveness"
        raise ModelUnavailable(f"{error}. {advice}") from error


def _synchronize_bundle(device: Door) -> None:
    try:
        click.echo(f"Ready, with the server's bundle {device.synchronize_bundle().bundle.fingerprint}.", err=True)
    except ServiceError as error:
        # After a power failure the device may start before the server, so only a rejected API key is fatal.
        if build_error_event(error).decision == "refused":
            raise
        click.echo(f"The device accepts nobody until the server responds: {error}", err=True)


def _iterate_events(
    device: Door, frames: Source, claimed_id: str | None, claimed_id_file: TextIO | None
) -> Iterator[Event]:
    if claimed_id_file:
        stripped_lines = (line.strip() for line in claimed_id_file)
        return device.check_badges(frames, filter(None, stripped_lines))
    if claimed_id is not None:
        return device.check_badges(frames, [claimed_id])
    return device.identify(frames)
