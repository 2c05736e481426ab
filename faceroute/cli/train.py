"""The `train` command."""

import shlex
from contextlib import closing
from pathlib import Path

import click

from faceroute.bundle.files import check_destination, read_bundle, read_costs, resolve_bundle_directory, write_bundle
from faceroute.cli import options
from faceroute.cli.output import print_table
from faceroute.gallery.bundles import read_active_bundle
from faceroute.storage.database import Database
from faceroute.verifier import select_shipped_bundle


@click.command("train")
@click.argument("data_path", metavar="DATA", type=options.PATH)
@click.option(
    "--out",
    "output_directory",
    type=options.PATH,
    metavar="DIRECTORY",
    required=True,
    help="The directory for the new bundle.",
)
@click.option(
    "--config",
    "config_name",
    metavar="FILE",
    help="A TOML file, or the name of a shipped config, such as `default`, `offline`, `published` or `classic`.  "
    "[default: the config of the current bundle]",
)
@options.fmr
@click.option(
    "--miss-budget",
    type=click.FloatRange(0, 0.5, min_open=True),
    metavar="FRACTION",
    help="The fraction of genuine attempts that a cheap route may lose. A higher value makes verification cheaper.  "
    "[default: the config's]",
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="The random seed.  [default: the config's]")
@click.option(
    "--costs",
    "cost_bundle_name",
    metavar="BUNDLE",
    help="Copy the routes' costs from this bundle instead of measuring them on this machine.",
)
@click.option(
    "--bundle",
    "bundle_name",
    metavar="NAME",
    help="The current bundle, which the new one is compared with.  [default: the gallery's, or else a shipped one]",
)
@options.scheduler
@click.option("--replace", is_flag=True, help="Overwrite an existing bundle in the output directory.")
def train_bundle(
    data_path: Path,
    output_directory: Path,
    config_name: str | None,
    fmr: float | None,
    miss_budget: float | None,
    seed: int | None,
    cost_bundle_name: str | None,
    bundle_name: str | None,
    replace: bool,
) -> None:
    """Train routes and a selector on your own photos, and write a bundle.

    DATA is a directory with one subdirectory per subject, or a CSV file with the columns `path` and `person`. The new
    bundle is compared with the current one on held-out subjects. The gallery and the ledger are unchanged.
    """
    from faceroute.datasets.photos import read_multi_subject_dataset
    from faceroute.evaluation import recommendation
    from faceroute.training import train
    from faceroute.training.config import read_config
    from faceroute.training.inheritance import build_retraining_config
    from faceroute.training.progress import Progress

    check_destination(output_directory, replace)
    samples = read_multi_subject_dataset(data_path)
    requested_config = read_config(config_name) if config_name else None
    with closing(Database()) as database:
        gallery_bundle = read_active_bundle(database)
    if bundle_name:
        current_bundle = read_bundle(bundle_name)
    elif gallery_bundle:
        current_bundle = gallery_bundle
    elif requested_config and requested_config.base:
        # The config's base has priority over the shipped default, so that an offline config causes no download.
        current_bundle = read_bundle(requested_config.base)
    else:
        current_bundle = read_bundle(select_shipped_bundle())
    config = requested_config or build_retraining_config(current_bundle)
    config = config.override_settings(fmr=fmr, miss_budget=miss_budget, seed=seed)
    config.validate_components()
    costs = read_costs(resolve_bundle_directory(cost_bundle_name)) if cost_bundle_name else None

    progress = Progress(visible=True)
    training_result = train.train_bundle(samples, config, costs, progress)
    new_bundle = training_result.build_bundle()
    write_bundle(new_bundle, output_directory, replace)
    click.echo(f"Wrote {output_directory}\n")
    print_table(recommendation.build_route_table(new_bundle), "Routes")
    if not training_result.split["held_out"]:
        click.echo("No subjects were held out, so it was not compared with the current bundle.")
        return

    review = recommendation.review_training(training_result, new_bundle, current_bundle, progress)
    print_table(review.curve, "Accuracy against cost on held-out subjects; choose another row with --miss-budget")
    print_table(review.comparison, "Against the current bundle, on the same subjects")
    click.echo(review.verdict)
    if review.recommended:
        command = "move" if gallery_bundle else "serve --bundle"
        click.echo(f"Use it with: faceroute {command} {shlex.quote(str(output_directory.resolve()))}")
