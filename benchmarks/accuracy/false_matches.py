"""FMR of the shipped bundles on held-out subjects: by data set, quality band, demographic group and template size."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from benchmarks.common.arguments import add_bundles_argument, add_data_argument, add_lfw_argument
from benchmarks.common.datasets import read_fairface, read_held_out_half
from benchmarks.common.tables import Rows, print_table
from faceroute.bundle.files import read_bundle
from faceroute.bundle.model import Bundle
from faceroute.calibration.intervals import Rate
from faceroute.datasets.photos import read_dataset
from faceroute.evaluation.evaluate import Evaluation
from faceroute.evaluation.protocols import build_all_pairs_trials, build_enrolment_trials, score_all_pairs
from faceroute.evaluation.systems import compute_metrics
from faceroute.pipeline.extractor import Extractor
from faceroute.training.features import Features, extract_sample_features
from faceroute.training.thresholds import compute_quality_bands
from faceroute.training.trials import Trials

TARGET_FMR = 1e-3
STRICT_TARGET_FMR = 1e-4
#: The directory of each data set that has a held-out half, by title.
SPLIT_DATASETS = {"MUCT": "muct", "CFP": "cfp", "Yale B": "yaleb", "faces96": "faces96", "London": "london"}
TEMPLATE_SIZES = (1, 2, 5, 9, 30)


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_bundles_argument(parser)
    add_lfw_argument(parser)


def run_benchmark(arguments: Namespace) -> None:
    data_directory = arguments.data_directory
    datasets = {title: read_held_out_half(data_directory, name) for title, name in SPLIT_DATASETS.items()}
    datasets["MFR2"] = read_dataset(data_directory / "mfr2")
    datasets["FairFace"] = read_fairface(data_directory, "val")
    if arguments.include_lfw:
        datasets["LFW"] = read_dataset(data_directory / "lfw")
    print("False matches per thousand impostor attempts, with the upper bound of the 95% interval in brackets")
    for bundle_name in arguments.bundles:
        bundle = read_bundle(bundle_name)
        features = {}
        evaluations = {}
        for title, samples in datasets.items():
            features[title] = extract_sample_features(samples, Extractor.from_bundle(bundle), bundle.all_views)
            evaluations[title] = evaluate_trials(bundle, build_all_pairs_trials(features[title]))
        print_table(f"{bundle_name}: all impostor pairs", build_dataset_table(evaluations))
        print_table(f"{bundle_name}: within FairFace groups", build_group_table(evaluations["FairFace"]))
        print_table(f"{bundle_name}: photos enrolled", build_template_size_table(bundle, features))


def evaluate_trials(bundle: Bundle, trials: Trials) -> Evaluation:
    return Evaluation(bundle, score_all_pairs(bundle, trials, TARGET_FMR), TARGET_FMR)


def format_per_thousand(rate: Rate) -> str:
    """Return `rate` per thousand, with the upper bound of its interval in brackets, or "-" if it has no trials."""
    if rate.rate is None or rate.high is None:
        return "-"
    return f"{1000 * rate.rate:.2f} ({1000 * rate.high:.2f})"


def build_dataset_table(evaluations: dict[str, Evaluation]) -> Rows:
    yield ["Set", "Impostor attempts", "At 1e-3", "At 1e-4", "Worst quality band at 1e-3"]
    for title, evaluation in evaluations.items():
        attempts = evaluation.attempts
        fmr_by_band = {
            band: compute_metrics(attempts, evaluation.decisions, row_mask[attempts.pairs.probes]).fmr
            for band, row_mask in compute_quality_bands(attempts.features.quality)
        }
        worst_band = max(fmr_by_band, key=lambda band: (fmr_by_band[band].rate or 0, fmr_by_band[band].total))
        yield [
            title,
            f"{evaluation.metrics.fmr.total:,}",
            format_per_thousand(evaluation.metrics.fmr),
            format_per_thousand(replace(evaluation, fmr=STRICT_TARGET_FMR).metrics.fmr),
            f"{format_per_thousand(fmr_by_band[worst_band])}, {worst_band}",
        ]


def build_group_table(evaluation: Evaluation) -> Rows:
    yield ["Group", "At 1e-3"]
    for group, metrics in evaluation.groups["group"].items():
        yield [group, format_per_thousand(metrics.fmr)]


def build_template_size_table(bundle: Bundle, features: dict[str, Features]) -> Rows:
    yield ["Set", *(f"Up to {size} enrolled" for size in TEMPLATE_SIZES)]
    for title in ("MUCT", "CFP", "Yale B", "faces96"):
        row = [title]
        for size in TEMPLATE_SIZES:
            evaluation = evaluate_trials(bundle, build_enrolment_trials(features[title], size))
            row.append(format_per_thousand(evaluation.metrics.fmr))
        yield row
