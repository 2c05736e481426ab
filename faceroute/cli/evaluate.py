"""The `evaluate` command."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from faceroute.cli import options
from faceroute.cli.options import resolve_bundle
from faceroute.cli.output import print_json, print_table, printable

if TYPE_CHECKING:
    from faceroute.evaluation.evaluate import Evaluation


@click.command("evaluate")
@click.argument("data_path", metavar="DATA", type=options.PATH)
@click.option(
    "--pairs",
    "pairs_path",
    type=options.FILE,
    help="Compare only the pairs in this file, which has the format of LFW's pairs.txt or is a CSV file with the "
    "columns `probe` and `reference`.",
)
@options.enrolled_count
@click.option("--report", "report_path", type=options.FILE, help="Write a self-contained HTML report to this file.")
@click.option(
    "--scores",
    "score_paths",
    type=options.FILE,
    multiple=True,
    help="Write the scores to this file, for `fuse` or bob: as bob's CSV if the name ends in .csv, and otherwise as "
    "its four columns. It may be repeated.",
)
@options.bundle
@options.fmr
@options.route
@options.scheduler
@options.as_json
def evaluate_bundle(
    data_path: Path,
    pairs_path: Path | None,
    enrolled_count: int | None,
    report_path: Path | None,
    score_paths: tuple[Path, ...],
    bundle_name: str | None,
    fmr: float | None,
    route: str | None,
    as_json: bool,
) -> None:
    """Measure a bundle's error rates, route usage and cost on labelled photos.

    DATA is a directory with one subdirectory per subject, or a CSV file with the columns `path` and `person`. Use
    subjects that the bundle was not trained on. The comparisons are not recorded in the ledger.
    """
    from faceroute.datasets.pairs import read_pairs
    from faceroute.datasets.photos import read_multi_subject_dataset
    from faceroute.datasets.scores import write_scores
    from faceroute.evaluation import evaluate
    from faceroute.training.progress import Progress

    _prepare_output_paths([report_path, *score_paths], input_paths=[data_path, pairs_path])
    samples = read_multi_subject_dataset(data_path)
    photo_directory = data_path if data_path.is_dir() else data_path.parent
    pairs = read_pairs(pairs_path, samples, photo_directory) if pairs_path else None
    progress = Progress(visible=True)
    evaluation = evaluate.evaluate_bundle(
        resolve_bundle(bundle_name),
        samples,
        pairs,
        fmr=fmr,
        route=route,
        enrolled=enrolled_count,
        exhaustive=bool(score_paths),
        progress=progress,
    )
    for error_message in evaluation.attempts.features.unreadable:
        progress.print_message(f"Skipped: {printable(error_message)}")
    for score_path in score_paths:
        write_scores(evaluation.build_score_rows(), score_path, evaluation.score_source)
    if report_path:
        from faceroute.evaluation.report import write_report

        short_bundle_name = Path(bundle_name).name if bundle_name else None
        write_report(evaluation, report_path, title=data_path.resolve().name, bundle_name=short_bundle_name)
    if as_json:
        print_json(evaluation.as_dict())
    else:
        _print_evaluation(evaluation)


def _prepare_output_paths(output_paths: Iterable[Path | None], input_paths: Sequence[Path | None]) -> None:
    """Create the directories of `output_paths`. Raise `InvalidDataset` if one would overwrite an input."""
    for output_path in filter(None, output_paths):
        options.validate_output_path(output_path, input_paths)
        output_path.parent.mkdir(parents=True, exist_ok=True)


def _print_evaluation(evaluation: "Evaluation") -> None:
    from faceroute.evaluation import tables

    for line in (evaluation.verdict.sentence, *evaluation.label_errors):
        click.echo(printable(line))
    click.echo()
    print_table(tables.build_summary_table(evaluation))
    print_table(tables.build_routes_table(evaluation), "Decisions by route")
    print_table(tables.build_treatments_table(evaluation), "Treatments, as fractions of all photos")
    print_table(tables.build_systems_table(evaluation), "Compared with each route alone and with the baselines")
    for column, rows in tables.build_group_tables(evaluation).items():
        print_table(rows, f"By {column!r}")
