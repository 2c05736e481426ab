"""The commands that read and annotate the ledger: routes, feedback and audit."""

from dataclasses import asdict
from datetime import UTC, datetime

import click

import faceroute
from faceroute.bundle.files import read_bundle
from faceroute.calibration.intervals import format_percent
from faceroute.cli import options
from faceroute.cli.output import format_utc, print_csv, print_json, print_json_array, print_styled, print_table
from faceroute.errors import UnknownRoute
from faceroute.gallery.audit import format_csv_lines
from faceroute.storage.ledger import Ledger
from faceroute.storage.route_summary import summarize_ledger

USAGE_HEADINGS = ["Decisions", "Share", "Mean ms", "Truth known", "Accuracy (95%)"]
ROUTE_HEADINGS = ["Route", *USAGE_HEADINGS, "False matches", "False rejects", "Rechecked", "Agreement (95%)"]
TREATMENT_HEADINGS = ["Treatment", *USAGE_HEADINGS]


def _parse_time(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    """Convert the ISO 8601 `text` to Unix seconds. A time without an offset is in UTC."""
    if text is None:
        return None
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        raise click.BadParameter(
            f"expected an ISO 8601 time such as 2027-01-31 or 2027-01-31T08:00+01:00, got {text!r}"
        ) from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


@click.command("routes")
@click.option(
    "--bundle", "bundle_name", metavar="NAME", help="Count only the decisions of this bundle.  [default: all bundles]"
)
@click.option("--resume", "resumed_route", metavar="ROUTE", help="End the suspension of this route.")
@click.option(
    "--since",
    metavar="TIME",
    callback=_parse_time,
    help="Start at this ISO 8601 date or time, in UTC unless it has an offset.  [default: the latest 100,000 rows]",
)
@options.as_json
def summarize_routes(bundle_name: str | None, resumed_route: str | None, since: float | None, as_json: bool) -> None:
    """Show the usage, accuracy and cost of each route and treatment.

    The figures come from the ledger. Accuracy counts only the decisions that have received `feedback`.
    """
    ledger = Ledger()
    if resumed_route and not ledger.resume_route(resumed_route):
        raise UnknownRoute(f"no route named {resumed_route!r} is suspended")
    fingerprint = read_bundle(bundle_name).fingerprint if bundle_name else None
    summary = summarize_ledger(ledger, fingerprint, since)
    if as_json:
        print_json(asdict(summary))
        return

    route_rows = [
        [
            route.route,
            str(route.decisions),
            format_percent(route.share),
            "-" if route.milliseconds is None else f"{route.milliseconds:.1f}",
            str(route.accuracy.total),
            str(route.accuracy),
            f"{route.fmr.count} of {route.fmr.total}",
            f"{route.fnmr.count} of {route.fnmr.total}",
            str(route.agreement.total),
            str(route.agreement),
        ]
        for route in summary.routes
    ]
    title = f"{summary.decisions} decisions, of which {summary.retakes} asked for a retake"
    print_table([ROUTE_HEADINGS, *route_rows], title)
    searches = ", ".join(f"{count} {outcome}" for outcome, count in summary.identifications.items())
    click.echo(f"Since {format_utc(summary.since)}. Identifications, apart from the above: {searches}.\n")

    treatment_rows = [
        [
            treatment.treatment,
            str(treatment.decisions),
            format_percent(treatment.share),
            f"{treatment.milliseconds:.1f}",
            str(treatment.accuracy.total),
            str(treatment.accuracy),
        ]
        for treatment in summary.treatments
    ]
    if treatment_rows:
        print_table([TREATMENT_HEADINGS, *treatment_rows])
    click.echo("Accuracy counts only feedback. Agreement is with the strongest route, which can be wrong too.")
    for route in summary.routes:
        if route.suspended:
            advice = f"Undo with: faceroute routes --resume {route.route}"
            print_styled(f"SUSPENDED {route.route}: {route.suspended}. {advice}", color="red")


@click.command("feedback")
@click.argument("decision_id", metavar="ID")
@click.argument("label", type=click.Choice(["same", "different"]))
def record_feedback(decision_id: str, label: str) -> None:
    """Record whether the photos of a decision really showed the same person.

    ID is the decision id that `verify` printed or the service returned.
    """
    Ledger().record_truth(decision_id, label == "same")


@click.command("audit")
@click.option("--subject", "subject_id", metavar="ID", help="Print only the rows about this subject.")
@click.option("--key", "key_name", metavar="NAME", help="Print only the rows of requests with this API key.")
@click.option(
    "--since",
    metavar="TIME",
    callback=_parse_time,
    help="Start at this ISO 8601 date or time, in UTC unless it has an offset.",
)
@click.option("--until", metavar="TIME", callback=_parse_time, help="End just before this date or time.")
@click.option(
    "--decision", metavar="OUTCOME", help="Print only the rows with this outcome, such as `no_match` or `enrolled`."
)
@options.as_json
def export_audit(
    subject_id: str | None,
    key_name: str | None,
    since: float | None,
    until: float | None,
    decision: str | None,
    as_json: bool,
) -> None:
    """Print the ledger's decisions, rejected requests and changes, oldest first.

    The output is CSV for spreadsheets, with a byte-order mark and ISO times. An id that a spreadsheet would evaluate or
    reformat, such as `=A1` or `007`, gets a leading apostrophe. The JSON has unchanged ids and Unix times.
    """
    with faceroute.open_gallery(create=False) as gallery:
        rows = gallery.audit(subject_id, key_name, since, until, decision)
        if as_json:
            print_json_array(rows)
        else:
            print_csv(format_csv_lines(rows))
