"""Format evaluations and route comparisons as tables of strings, for both the terminal and the report."""

from faceroute.calibration.intervals import format_percent
from faceroute.evaluation.compare import GridResult
from faceroute.evaluation.evaluate import Evaluation
from faceroute.evaluation.systems import SystemMetrics

#: The first row holds the headings.
Table = list[list[str]]
ERROR_HEADINGS = ["False matches (95%)", "False rejects (95%)", "ms"]
ROUTE_FRACTIONS_HEADING = "Route fractions"


def build_summary_table(evaluation: Evaluation) -> Table:
    """Return the overall error rates of `evaluation`, each with its denominator."""
    metrics = evaluation.metrics
    features = evaluation.attempts.features
    impostor_retakes = _format_fraction(metrics.impostor_retakes)
    rows = [
        ["Metric", "Value", "Out of"],
        ["Target false-match rate", format_percent(evaluation.fmr), ""],
        ["False matches (95%)", str(metrics.fmr), f"{metrics.fmr.total:,} impostor attempts"],
        ["False rejects (95%)", str(metrics.fnmr), f"{metrics.fnmr.total:,} genuine attempts; a retake is a rejection"],
        [
            "Retakes",
            _format_fraction(metrics.genuine_retakes),
            f"genuine attempts; {impostor_retakes} of impostor attempts",
        ],
        ["Unusable photos", str(int((~features.usable).sum())), f"{len(features):,} photos"],
        ["Cllr", _format_number(metrics.cllr, 3), ""],
    ]
    if metrics.accuracy is not None:
        pair_count = len(evaluation.attempts.pairs)
        rows.append(["Accuracy over folds", format_percent(metrics.accuracy), f"{pair_count:,} pairs"])
    return rows


def build_routes_table(evaluation: Evaluation) -> Table:
    """Return the fractions of the attempts of `evaluation` that each route decided, with its accuracy and latency."""
    rows = [["Route", "Genuine attempts", "Impostor attempts", "Accuracy", "ms"]]
    for name, metrics in evaluation.metrics.routes.items():
        fractions = (metrics.genuine_share, metrics.impostor_share, metrics.accuracy)
        rows.append([name, *map(_format_fraction, fractions), _format_number(metrics.milliseconds, 1)])
    return rows


def build_treatments_table(evaluation: Evaluation) -> Table:
    """Return one row per treatment of `evaluation`, or an empty table if the bundle has no treatments."""
    if not evaluation.treatments:
        return []
    rows = [["Treatment", "Tried on", "Applied to", "Accuracy", "ms per try"]]
    for name, metrics in evaluation.treatments.items():
        fractions = (metrics.tried, metrics.applied, metrics.accuracy)
        rows.append([name, *map(_format_fraction, fractions), _format_number(metrics.milliseconds, 1)])
    return rows


def build_systems_table(evaluation: Evaluation) -> Table:
    """Return one row per system of `evaluation`. There is an accuracy column only for listed pairs."""
    rows = [["System", "Accuracy", *ERROR_HEADINGS, ROUTE_FRACTIONS_HEADING]]
    for name, metrics in evaluation.systems.items():
        accuracy = _format_fraction(metrics.accuracy)
        rows.append([name, accuracy, *format_error_rates(metrics), format_route_fractions(metrics)])
    if evaluation.metrics.accuracy is None:
        for row in rows:
            del row[1]
    return rows


def build_group_tables(evaluation: Evaluation) -> dict[str, Table]:
    """Return a table for each group column of `evaluation`, with one row per group."""
    tables = {}
    for column, metrics_by_group in evaluation.groups.items():
        rows = [["Group", *ERROR_HEADINGS, ROUTE_FRACTIONS_HEADING]]
        for name, metrics in metrics_by_group.items():
            rows.append([name, *format_error_rates(metrics), format_route_fractions(metrics)])
        tables[column] = rows
    return tables


def build_grid_table(comparison: GridResult) -> Table:
    """Return one row per route of `comparison`. An asterisk marks the Pareto front."""
    front = comparison.find_pareto_front()
    rows = [["", "Route", "Removed", "Dimensions", "Equal error", "Rank-1 (95%)", "ms", "Bytes"]]
    for result in comparison.routes:
        rows.append(
            [
                "*" if result in front else "",
                result.name,
                "" if result.removed is None else f"{result.removed:.0%}",
                str(result.dimensions),
                format_percent(result.equal_error),
                str(result.rank_one),
                f"{result.milliseconds:.2f}",
                f"{result.bytes:,}",
            ]
        )
    return rows


def format_error_rates(metrics: SystemMetrics) -> list[str]:
    """Return the cells of `metrics` for the columns `ERROR_HEADINGS`."""
    return [str(metrics.fmr), str(metrics.fnmr), _format_number(metrics.milliseconds, 1)]


def format_route_fractions(metrics: SystemMetrics) -> str:
    """Return a cell such as "tiny 90%, dcnn 10%". Routes of `metrics` that round to 0% are omitted."""
    return ", ".join(f"{name} {route.share:.0%}" for name, route in metrics.routes.items() if route.share >= 0.005)


def _format_fraction(value: float | None) -> str:
    return "-" if value is None else format_percent(value)


def _format_number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"
