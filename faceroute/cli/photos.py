"""The commands that process a photo: verify, identify, faces, candidates and quality."""

import json
import os
import sys
from typing import Any

import click

import faceroute
from faceroute.cli import options
from faceroute.cli.options import resolve_bundle, resolve_liveness_check
from faceroute.cli.output import format_count, print_json, print_json_array, print_table, printable
from faceroute.errors import PhotoTooLarge, UnreadablePhoto
from faceroute.faces.clips import is_video_file
from faceroute.results import Result, Step
from faceroute.storage.ledger import Ledger
from faceroute.verifier import load

VERIFY_EXIT_STATUSES = {"match": 0, "no_match": 1, "retake": 3}
IDENTIFY_EXIT_STATUSES = {"identified": 0, "unknown": 1, "retake": 3}


@click.command("verify")
@click.argument("probe")
@click.argument("reference", required=False)
@click.option("--subject", "subject_id", metavar="ID", help="Compare with this enrolled subject instead of REFERENCE.")
@options.bundle
@options.fmr
@options.route
@options.liveness
@options.as_json
def verify_probe(
    probe: str,
    reference: str | None,
    subject_id: str | None,
    bundle_name: str | None,
    fmr: float | None,
    route: str | None,
    liveness_name: str | None,
    as_json: bool,
) -> None:
    """Compare a photo or video with a reference photo or an enrolled subject.

    PROBE is a photo or a video, and REFERENCE is a photo. The decision is recorded in the ledger.

    The exit status is 0 for a match, 1 for no match, 2 for an error and 3 for a retake.
    """
    if reference is not None and subject_id is None:
        if not os.path.splitext(reference)[1] and not os.path.exists(reference):
            raise click.UsageError(f"there is no file {reference!r}; for an enrolled subject, put --subject before it")
        ledger = Ledger()
        bundle = resolve_bundle(bundle_name, ledger.database)
        verifier = load(bundle, ledger=ledger, liveness=resolve_liveness_check(liveness_name))
        result = verifier.verify(probe, reference, fmr, route)
    elif subject_id is not None and reference is None:
        liveness = resolve_liveness_check(liveness_name)
        with faceroute.open_gallery(bundle=bundle_name, create=False, liveness=liveness) as gallery:
            result = gallery.verify(probe, subject_id, fmr, route)
    else:
        raise click.UsageError("pass either a REFERENCE photo or --subject")
    if as_json:
        print_json(result.as_dict())
    else:
        _print_decision(_format_result(result), result.id)
    sys.exit(VERIFY_EXIT_STATUSES[result.decision])


def _print_decision(lines: list[str], decision_id: str | None) -> None:
    """Print `lines` and `decision_id`, with all but the first line indented."""
    click.echo("\n  ".join([*lines, f"decision id {decision_id}"]))


def _format_result(result: Result) -> list[str]:
    if result.decision == "retake":
        return ["retake", *result.reasons]
    lines = [
        f"{result.decision} by {result.route} in {result.milliseconds:.1f} ms, at a false-match rate of {result.fmr:g}"
    ]
    if quality := result.quality:
        lines.append(
            f"probe: pose {quality.pose:.0f} deg, entropy {quality.entropy:.1f} bits, contrast {quality.contrast:.2f}"
        )
    if result.treatments:
        lines.append(f"treatments: {', '.join(result.treatments)}")
    lines.extend(_format_step(step) for step in result.steps)
    return lines


def _format_step(step: Step) -> str:
    # The score determines the decision, and is shown because a positive LLR can still be below the threshold.
    threshold_text = "" if step.threshold is None else f" of {step.threshold:.1f} needed"
    outcome_text = step.outcome.replace("_", " ")
    return f"{step.route}: LLR {step.llr:+.1f}, score {step.score:.1f}{threshold_text}, {outcome_text}"


@click.command("identify")
@click.argument("probe")
@click.option(
    "--rate",
    "search_rate",
    type=float,
    metavar="RATE",
    help="The target probability that a search names anyone for a person who is not enrolled.  "
    "[default: the bundle's false-match rate]",
)
@options.liveness
@options.as_json
def identify_probe(probe: str, search_rate: float | None, liveness_name: str | None, as_json: bool) -> None:
    """Search the enrolled subjects for the face in a photo or video.

    For a video, it prints one line for each person who appears. Each decision is recorded in the ledger.

    The exit status is 0 for identified, 1 for unknown, 2 for an error and 3 for a retake. For a video it is the lowest
    status of anyone in it, or 3 if nobody appears.
    """
    with faceroute.open_gallery(create=False, liveness=resolve_liveness_check(liveness_name)) as gallery:
        if is_video_file(probe):
            sys.exit(_identify_video(gallery, probe, search_rate, as_json))
        identification = gallery.identify(probe, search_rate)
    if as_json:
        print_json(identification.as_dict())
    else:
        _print_decision(_format_identification(identification), identification.id)
    sys.exit(IDENTIFY_EXIT_STATUSES[identification.decision])


def _identify_video(gallery: "faceroute.Gallery", video_path: str, search_rate: float | None, as_json: bool) -> int:
    """Print one line per tracked face, and return the exit status."""
    exit_statuses = set()
    for passage in gallery.identify_each(video_path, search_rate):
        click.echo(json.dumps(passage.as_dict()) if as_json else _format_passage(passage))
        exit_statuses.add(IDENTIFY_EXIT_STATUSES[passage.decision])
    if not exit_statuses:
        click.echo("Nobody appears in this video.", err=True)
        return IDENTIFY_EXIT_STATUSES["retake"]
    return min(exit_statuses)


def _format_passage(passage: "faceroute.Passage") -> str:
    line = f"{passage.first_seen:.1f} to {passage.last_seen:.1f} s: {passage.decision}"
    if passage.subject:
        line += f" {passage.subject}"
    for reason in passage.reasons:
        line += f" ({reason})"
    if passage.others:
        line += f", with {format_count(passage.others, 'other')} in view"
    return printable(line)


def _format_identification(identification: "faceroute.Identification") -> list[str]:
    if identification.decision == "retake":
        return ["retake", *identification.reasons]
    lines = [
        f"identified {printable(identification.subject)}" if identification.subject else "unknown",
        *identification.reasons,
        f"searched {format_count(identification.searched, 'subject')} by {identification.route} "
        f"in {identification.milliseconds:.1f} ms, at a false-identification rate of {identification.rate:g}",
    ]
    if identification.extrapolated:
        lines.append("the rate is extrapolated: this search needs more than the bundle has evidence for")
    return lines


@click.command("faces")
@click.argument("photo")
@options.bundle
@options.as_json
def list_faces(photo: str, bundle_name: str | None, as_json: bool) -> None:
    """List every face in a photo, largest first.

    Positions and sizes are in pixels. The JSON includes each face's embedding.

    The exit status is 0 if there is a face, 2 for an error and 3 if there is no face.
    """
    probes = load(resolve_bundle(bundle_name)).faces(photo)
    if as_json:
        print_json_array(probe.as_face_dict() for probe in probes)
    else:
        rows = [["x", "y", "Width", "Height", "Recognisability", "State"]]
        for probe in probes:
            box_cells = [str(value) for value in probe.box or ()]
            rows.append([*box_cells, f"{probe.recognisability:.2f}", "; ".join(probe.reasons) or "usable"])
        print_table(rows, format_count(len(probes), "face"))
    sys.exit(0 if probes else 3)


@click.command("candidates")
@click.argument("probe")
@click.option(
    "-k", "candidate_count", type=int, metavar="N", default=5, show_default=True, help="The number of subjects to list."
)
@options.as_json
def list_candidates(probe: str, candidate_count: int, as_json: bool) -> None:
    """List the enrolled subjects who are most similar to a photo.

    This is not a decision: some subject always ranks first, even for a person who is not enrolled.
    """
    with faceroute.open_gallery(create=False) as gallery:
        candidates = gallery.candidates(probe, candidate_count)
    if as_json:
        print_json([candidate.as_dict() for candidate in candidates])
    else:
        rows = [[candidate.subject, f"{candidate.score:.1f}", f"{candidate.llr:+.1f}"] for candidate in candidates]
        print_table([["Subject", "Score", "LLR"], *rows])


@click.command("quality")
@click.argument("photos", nargs=-1, required=True, metavar="PHOTO...")
@options.bundle
@options.as_json
def measure_quality(photos: tuple[str, ...], bundle_name: str | None, as_json: bool) -> None:
    """Measure the quality of photos, and print any reason for a retake.

    The exit status is 0, even if a photo needs a retake. If a photo is unreadable, the others are still measured and
    the exit status is 2.
    """
    verifier = load(resolve_bundle(bundle_name))
    reports: list[dict[str, Any]] = []
    for photo in photos:
        try:
            reports.append({"photo": photo} | verifier.probe(photo).as_dict())
        except (UnreadablePhoto, PhotoTooLarge) as error:
            click.echo(f"Error: {error}", err=True)
    if as_json:
        print_json(reports)
    else:
        for report in reports:
            _print_quality_report(report)
    sys.exit(0 if len(reports) == len(photos) else 2)


def _print_quality_report(report: dict[str, Any]) -> None:
    click.echo(f"{printable(click.format_filename(report['photo']))}: {'; '.join(report['reasons']) or 'usable'}")
    if report["treatments"]:
        click.echo(f"  measured after the treatments {', '.join(report['treatments'])}")
    for name, value in (report["quality"] or {}).items():
        click.echo(f"  {name:<20}{value:8.2f}")
