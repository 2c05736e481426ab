"""The `compare` command."""

from pathlib import Path

import click

from faceroute.cli import options
from faceroute.cli.output import format_count, print_json, print_table
from faceroute.runtime.files import write_atomically
from faceroute.verifier import select_shipped_bundle

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@click.command("compare")
@click.argument("data_path", metavar="DATA", type=options.PATH)
@click.option(
    "--descriptor",
    "descriptors",
    metavar="PART",
    multiple=True,
    help="A descriptor to compare, such as `hog` or `dct(block=8)`. It may be repeated.  "
    "[default: pixels, hog, lbp, dct, gabor, statistics, and the shipped networks]",
)
@click.option(
    "--reducer",
    "reducers",
    metavar="PARTS",
    multiple=True,
    help="A reducer, several joined by `+`, or `none`. It may be repeated.  [default: pca, pca+lda]",
)
@click.option(
    "--matcher",
    "matchers",
    metavar="PART",
    multiple=True,
    help="A matcher to compare. It may be repeated.  [default: cosine, knn, svm]",
)
@click.option("--detector", metavar="NAME", help="The face detector.  [default: yunet, or mtcnn if it is unavailable]")
@click.option(
    "--protocol",
    type=click.Choice(["unseen", "closed-set"]),
    default="unseen",
    show_default=True,
    help="`unseen` fits and tests on different subjects. `closed-set` fits on the test subjects' enrolled photos, as "
    "many papers do.",
)
@options.enrolled_count
@click.option(
    "--sweep/--no-sweep",
    default=True,
    show_default=True,
    help="Repeat each descriptor's best route with 0 to 50% of its dimensions removed.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    metavar="N",
    default=0,
    show_default=True,
    help="The random seed that splits the subjects in half.",
)
@click.option("--plot", "plot_path", type=options.FILE, help="Write a chart to this .png, .svg or .pdf file.")
@click.option(
    "--write-config", "config_path", type=options.FILE, help="Write the best trade-offs as a config for `train`."
)
@click.option(
    "--fmr",
    type=click.FloatRange(1e-5, 1, max_open=True),
    metavar="RATE",
    help="The target false-match rate of the written config.  [default: 0.001]",
)
@click.option("--replace", is_flag=True, help="Overwrite an existing chart or config.")
@options.as_json
def compare_routes(
    data_path: Path,
    descriptors: tuple[str, ...],
    reducers: tuple[str, ...],
    matchers: tuple[str, ...],
    detector: str | None,
    protocol: str,
    enrolled_count: int | None,
    sweep: bool,
    seed: int,
    plot_path: Path | None,
    config_path: Path | None,
    fmr: float | None,
    replace: bool,
    as_json: bool,
) -> None:
    """Compare descriptors, reducers and matchers on your own photos.

    It runs every combination, and prints the error rates, time and template size of each. DATA is a directory with one
    subdirectory per subject, or a CSV file with the columns `path` and `person`.
    """
    from faceroute.datasets.photos import read_multi_subject_dataset
    from faceroute.datasets.split import count_subjects
    from faceroute.evaluation import compare, grid, plots, proposal, tables
    from faceroute.training.config import read_config
    from faceroute.training.inheritance import get_full_detector_name
    from faceroute.training.progress import Progress

    _prepare_output_paths(plot_path, config_path, replace)
    samples = read_multi_subject_dataset(data_path)
    subject_count = count_subjects(samples)
    if config_path and subject_count < proposal.MIN_TRAINING_SUBJECTS:
        raise click.UsageError(
            f"--write-config needs {proposal.MIN_TRAINING_SUBJECTS} subjects to train the config, and {data_path} has "
            f"{subject_count}; add subjects, or omit --write-config"
        )
    progress = Progress(visible=True)
    detector = detector or get_full_detector_name(read_config(select_shipped_bundle()).detector)
    routes = grid.build_route_grid(
        descriptors or [*grid.CLASSICAL_DESCRIPTORS, *proposal.list_network_descriptors(detector)],
        reducers or grid.REDUCERS,
        matchers or grid.MATCHERS,
    )
    comparison = compare.compare_routes(
        samples, routes, detector, protocol=protocol, enrolled=enrolled_count, sweep=sweep, seed=seed, progress=progress
    )
    if as_json:
        print_json(comparison.as_dict())
    else:
        print_table(tables.build_grid_table(comparison))
        click.echo(
            f"{format_count(comparison.photos, 'photo')} of {comparison.people:,} subjects, "
            f"{comparison.without_face:,} without a face; protocol {protocol}. * marks the best trade-offs.\n"
            f"Face detection with {detector} adds {comparison.face_milliseconds:.1f} ms to every route."
        )
    if plot_path:
        plots.write_plot(comparison, plot_path)
    if config_path:
        config = proposal.propose_config(comparison, fmr)
        write_atomically(config_path, proposal.format_toml(config))
        if config.base:
            progress.print_message(
                f"{comparison.people} subjects are too few to support a false-match rate of {config.fmr:g}, so the "
                f"config ends with the networks of the {config.base} bundle. A higher --fmr needs fewer subjects."
            )
        progress.print_message(f"Wrote {config_path}, for: faceroute train DATA --config {config_path} --out BUNDLE")


def _prepare_output_paths(plot_path: Path | None, config_path: Path | None, replace: bool) -> None:
    """Validate the output paths and create their directories, before the comparison runs."""
    if plot_path and plot_path.suffix.lower() not in PLOT_SUFFIXES:
        raise click.BadParameter(
            f"the suffix must be one of {', '.join(PLOT_SUFFIXES)}, got {plot_path.suffix!r}", param_hint="--plot"
        )
    for output_path in filter(None, (plot_path, config_path)):
        if output_path.exists() and not replace:
            raise click.UsageError(f"{output_path} exists; choose another path, or pass --replace")
        output_path.parent.mkdir(parents=True, exist_ok=True)
