"""The `fuse` command."""

from dataclasses import asdict
from pathlib import Path

import click

from faceroute.calibration.intervals import format_percent
from faceroute.cli import options
from faceroute.cli.output import print_json, print_table, printable
from faceroute.terminal import show_progress_bar


@click.command("fuse")
@click.argument("score_paths", metavar="SCORES...", type=options.FILE, nargs=-1, required=True)
@click.option(
    "--fmr",
    type=float,
    metavar="RATE",
    default=1e-3,
    show_default=True,
    help="The target false-match rate of the fused decision.",
)
@click.option("--out", "output_path", type=options.FILE, help="Write the policy to this JSON file, for `Policy.load`.")
@click.option(
    "--rule",
    type=click.Choice(["selective", "weighted_sum", "fisher", "lr", "lr_svm"]),
    default="selective",
    show_default=True,
    help="The policy's fusion rule. `selective` stops when the evidence is sufficient, and the others always query "
    "every matcher.",
)
@click.option(
    "--missing",
    "missing_marker",
    type=float,
    metavar="VALUE",
    help="The value that marks a missing score, or `nan` if there is none.  "
    "[default: -1, in a file with no other negative score]",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    metavar="N",
    default=0,
    show_default=True,
    help="The random seed that splits the subjects.",
)
@options.as_json
def fit_fusion_policy(
    score_paths: tuple[Path, ...],
    fmr: float,
    output_path: Path | None,
    rule: str,
    missing_marker: float | None,
    seed: int,
    as_json: bool,
) -> None:
    """Fit and cross-validate a policy that fuses several matchers.

    Pass one score file per matcher: a matrix whose diagonal is genuine, or either of bob's formats. Each matcher is
    named after its file.
    """
    from threadpoolctl import threadpool_limits

    from faceroute.multimodal.fitting import cross_validate, fit
    from faceroute.multimodal.score_files import read_scores

    if output_path:
        options.validate_output_path(output_path, score_paths)
    with show_progress_bar("Reading scores"):
        scores = read_scores(score_paths, missing_marker)
    with threadpool_limits(1), show_progress_bar("Cross-validating"):
        errors_by_rule = cross_validate(scores, fmr, seed)
        fitted_fusion = fit(scores, fmr, seed)
        policy = fitted_fusion.policy() if rule == "selective" else fitted_fusion.build_single_rule_policy(rule)
    if output_path:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        policy.save(output_path)

    matcher_order = [scores.names[index] for index in policy.order_matchers()]
    subject_count = len(scores.shuffle_subjects(seed))
    if as_json:
        rules = {name: asdict(errors) for name, errors in errors_by_rule.items()}
        print_json(rules[rule] | {"target_fmr": fmr, "people": subject_count, "order": matcher_order, "rules": rules})
        return
    rows = [["Rule", "False matches", "False rejects", "Matchers per genuine attempt"]]
    for name, errors in errors_by_rule.items():
        rows.append([name, format_percent(errors.fmr), format_percent(errors.fnmr), f"{errors.mean_matchers:.2f}"])
    print_table(rows, f"{subject_count:,} subjects, cross-validated at a false-match rate of {fmr:g}")
    click.echo(f"At equal costs the policy asks for: {printable(', '.join(matcher_order))}")
