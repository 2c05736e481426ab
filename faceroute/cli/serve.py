"""The `serve` command."""

import logging
import socket
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple, TypeVar

import click

import faceroute
from faceroute.cli import options
from faceroute.cli.options import resolve_liveness_check
from faceroute.errors import MoveRefused
from faceroute.gallery.gallery import Gallery
from faceroute.gallery.records import AttemptLimits
from faceroute.monitor import DISAGREEMENT_BUDGET, RECHECK_FRACTION
from faceroute.quality.liveness import PASSIVE, load_liveness_check
from faceroute.storage.ledger import MAX_ROWS
from faceroute.verifier import select_shipped_bundle

ReturnValue = TypeVar("ReturnValue")
#: Opens the gallery, given a bundle's name or None.
GalleryFactory = Callable[[str | None], Gallery]

POSITIVE_INTEGER = click.IntRange(1)
POSITIVE_NUMBER = click.FloatRange(0, min_open=True)
FRACTION = click.FloatRange(0, 1)

logger = logging.getLogger("faceroute")


class StartupResult(NamedTuple):
    """What the server's main process needs from the start-up subprocess."""

    #: The first API key, if this start created it.
    new_api_key: str | None
    core_count: int
    #: Whether the gallery fell back to `offline` when it was created, and still uses it.
    uses_fallback_bundle: bool


@click.command("serve", context_settings={"show_default": True})
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    default=8000,
    help="The TCP port to listen on. 0 selects a free port.",
)
@click.option("--host", metavar="ADDRESS", default="127.0.0.1", help="The IPv4 or IPv6 address to listen on.")
@click.option(
    "--workers",
    "worker_count",
    type=POSITIVE_INTEGER,
    metavar="N",
    help="The number of worker processes.  [default: one per usable core]",
)
@options.bundle
@options.fmr
@options.search_rate
@click.option(
    "--subject-attempts",
    "max_subject_failures",
    type=POSITIVE_INTEGER,
    metavar="N",
    default=AttemptLimits.per_subject,
    help="The number of failed attempts that locks a subject.",
)
@click.option(
    "--key-attempts",
    "max_key_failures",
    type=POSITIVE_INTEGER,
    metavar="N",
    default=AttemptLimits.per_key,
    help="The number of failed attempts that locks an API key.",
)
@click.option(
    "--attempt-seconds",
    "failure_window_seconds",
    type=POSITIVE_NUMBER,
    metavar="SECONDS",
    default=AttemptLimits.seconds,
    help="How long failed attempts are counted, from the first one.",
)
@click.option(
    "--ledger-rows",
    type=POSITIVE_INTEGER,
    metavar="N",
    default=MAX_ROWS,
    help="The maximum number of decisions that the ledger keeps.",
)
@click.option(
    "--ledger-days",
    type=POSITIVE_NUMBER,
    metavar="DAYS",
    help="How long the ledger keeps a decision.  [default: no limit]",
)
@options.liveness
@click.option(
    "--recheck-share",
    type=FRACTION,
    metavar="FRACTION",
    default=RECHECK_FRACTION,
    help="The fraction of the cheaper routes' decisions that the strongest route rechecks.",
)
@click.option(
    "--disagreement-budget",
    type=FRACTION,
    metavar="FRACTION",
    default=DISAGREEMENT_BUDGET,
    help="The fraction of a route's rechecks that may disagree with it before it is suspended.",
)
def run_server(
    port: int,
    host: str,
    worker_count: int | None,
    bundle_name: str | None,
    max_subject_failures: int,
    max_key_failures: int,
    failure_window_seconds: float,
    liveness_name: str | None,
    **gallery_options: Any,
) -> None:
    """Run the HTTP service and the web console.

    If no admin key exists, it creates one and prints it once. Every decision is recorded in the ledger.
    """
    gallery_options["limits"] = AttemptLimits(max_subject_failures, max_key_failures, failure_window_seconds)
    open_gallery = partial(_open_gallery, liveness_name, gallery_options)
    address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=address_family) as listener:
        startup = _run_in_subprocess(partial(_prepare_gallery_with_json_log, open_gallery, bundle_name))
        if startup.new_api_key:
            click.echo(f"API key: {startup.new_api_key}")
            click.echo("It is an admin key, shown only now. `faceroute keys` makes others.")
        from faceroute.api.server import Server

        # Workers get no bundle name, because one that starts after a migration must use the gallery's current bundle.
        Server(open_gallery, listener, worker_count or startup.core_count, startup.uses_fallback_bundle).run()


def _open_gallery(
    liveness_name: str | None, gallery_options: dict[str, Any], bundle_name: str | None = None
) -> Gallery:
    """Open the gallery. Call this only after the fork, because the liveness check may load a network."""
    return faceroute.open_gallery(bundle=bundle_name, liveness=resolve_liveness_check(liveness_name), **gallery_options)


def _prepare_gallery_with_json_log(open_gallery: GalleryFactory, bundle_name: str | None) -> StartupResult:
    from faceroute.api.monitoring import capture_library_output

    restore_standard_error = capture_library_output()
    try:
        return _prepare_gallery(open_gallery, bundle_name)
    finally:
        restore_standard_error()


def _prepare_gallery(open_gallery: GalleryFactory, bundle_name: str | None) -> StartupResult:
    """Run a worker's initialization once before any worker starts, so that an error stops the command."""
    # joblib's count respects a container's CPU limit. This import is local so that the workers do not load joblib.
    from joblib import cpu_count

    with open_gallery(bundle_name) as gallery:
        _ = gallery.verifier  # Loads the networks, and raises if the bundle does not support the target FMR.
        status = gallery.status(query_hub=True)
        # A gallery that was created without the models migrates to the default bundle once they are available.
        if not bundle_name and status.on_fallback and not status.moving_to and select_shipped_bundle() == "default":
            logger.warning("The models are now available, so the gallery moves to the default bundle.")
            with suppress(MoveRefused):
                status = gallery.move("default")
        if upgrade_notice := status.format_upgrade_notice():
            logger.warning(upgrade_notice)
        if status.damaged:
            logger.warning("Run `faceroute check`: %s is damaged", status.damaged[0].part)
        if any(caller.liveness == PASSIVE for caller in gallery.keys.list()):
            load_liveness_check(PASSIVE)  # Downloads any missing model now instead of during a request.
        return StartupResult(gallery.keys.create_initial_admin_key(), cpu_count(), status.on_fallback)


def _run_in_subprocess(function: Callable[[], ReturnValue]) -> ReturnValue:
    """Call `function` in a new process, so that the workers' parent has no loaded model, thread or connection.

    The process is spawned instead of forked, because on macOS a download can crash a forked child.
    """
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function).result()
