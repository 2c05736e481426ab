"""The charts of the evaluation report and of `faceroute compare`."""

import math
from collections.abc import Callable, Mapping
from itertools import cycle
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, PercentFormatter
from scipy.special import ndtr, ndtri

from faceroute.arrays import Array
from faceroute.evaluation.compare import GridResult, RouteResult
from faceroute.evaluation.discard import DiscardCurve
from faceroute.evaluation.evaluate import Evaluation
from faceroute.evaluation.metrics import balance_class_weights, compute_reliability, count_errors
from faceroute.evaluation.systems import format_single_route_name
from faceroute.quality.vector import MEASURES
from faceroute.runtime.files import stage_atomic_write

DET_TICKS = (1e-4, 1e-3, 1e-2, 0.05, 0.2, 0.5)
DET_X_LIMITS = (3e-5, 0.6)
DET_Y_LIMITS = (3e-4, 0.8)
MAX_DET_POINTS = 400
ROUTING_MEASURE_LABELS = {"pose": "Pose (degrees)", "entropy": "Entropy (bits)", "contrast": "Contrast"}
ROUTING_BIN_COUNT = 6
#: A chart of this width is readable on a phone.
REPORT_WIDTH_INCHES = 4.8
# The palette has no red, which would suggest an error.
COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#0072b2", "#cc79a7", "#7a5fd0", "#8c6d31", "#17becf", "#7f7f7f", "#bcbd22")


def plot_det_curves(evaluation: Evaluation) -> Figure:
    """Return the DET curve of each route's z-score and of the final LLR, over the usable pairs of `evaluation`."""
    figure, (axes,) = _create_figure()
    attempts = evaluation.attempts
    rows = np.flatnonzero(attempts.usable)
    scores_by_name = {route: attempts.scored.get_evidence(route, rows).z_score for route in attempts.scored.routes}
    scores_by_name[evaluation.name] = evaluation.decisions.llr[rows]
    colours = _get_route_colours(evaluation) | {evaluation.name: "black"}
    for name, scores in scores_by_name.items():
        x, y = _compute_det_points(scores, attempts.pairs.genuine[rows], attempts.pairs.weights[rows])
        is_visible = (DET_X_LIMITS[0] < x) & (x < DET_X_LIMITS[1]) & (DET_Y_LIMITS[0] < y) & (y < DET_Y_LIMITS[1])
        if is_visible.any():
            style = "--" if name == evaluation.name else "-"
            marker = "." if len(x) < 12 else ""
            axes.plot(x, y, color=colours[name], label=name, linestyle=style, marker=marker)
    axes.axvline(evaluation.fmr, color="grey", linewidth=0.8)
    for set_scale, axis in ((axes.set_xscale, axes.xaxis), (axes.set_yscale, axes.yaxis)):
        set_scale("function", functions=(_compute_probit, ndtr))
        axis.set_ticks(DET_TICKS, [f"{100 * tick:g}%" for tick in DET_TICKS])
    axes.set(xlabel="False-match rate", ylabel="False-reject rate", xlim=DET_X_LIMITS, ylim=DET_Y_LIMITS)
    _add_legend(figure)
    return figure


def _compute_det_points(scores: Array, genuine: Array, weights: Array) -> tuple[Array, Array]:
    """Return the FMR and the false reject rate at up to `MAX_DET_POINTS` thresholds."""
    _, false_matches, false_rejects = count_errors(scores, genuine, weights)
    # The curve is a step function whose corners are where the threshold passes a genuine score.
    corners = np.flatnonzero(np.diff(false_rejects, prepend=-1) + np.diff(false_rejects, append=np.inf))
    corners = corners[np.unique(np.geomspace(1, len(corners), MAX_DET_POINTS).astype(int)) - 1]
    false_match_rates = np.clip(false_matches[corners] / false_matches.max(), 1e-6, 1 - 1e-6)
    false_reject_rates = np.clip(false_rejects[corners] / false_rejects.max(), 1e-6, 1 - 1e-6)
    return false_match_rates, false_reject_rates


def _compute_probit(rates: Array) -> Array:
    return ndtri(np.clip(rates, 1e-9, 1 - 1e-9))


def plot_accuracy_against_cost(evaluation: Evaluation) -> Figure:
    """Return the true accept rate and the latency of each system of `evaluation`, in rows so that none overlap."""
    systems = evaluation.systems
    colours = {format_single_route_name(route): colour for route, colour in _get_route_colours(evaluation).items()}
    colours[evaluation.name] = "black"
    figure, (accuracy_axes, latency_axes) = _create_figure(column_count=2, height_inches=0.9 + 0.3 * len(systems))
    for row, (name, metrics) in enumerate(systems.items()):
        colour = colours.get(name, "grey")
        fnmr = metrics.fnmr
        if fnmr.rate is not None and fnmr.low is not None and fnmr.high is not None:
            error_bars = [[fnmr.high - fnmr.rate], [fnmr.rate - fnmr.low]]
            accuracy_axes.errorbar(1 - fnmr.rate, row, xerr=error_bars, fmt="o", color=colour)
        if metrics.milliseconds is not None:
            bars = latency_axes.barh(row, metrics.milliseconds, 0.6, color=colour)
            latency_axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    accuracy_axes.set_yticks(range(len(systems)), list(systems))
    accuracy_axes.set(xlabel="True accepts", xlim=(-0.06, 1.06), ylim=(len(systems) - 0.5, -0.5))
    accuracy_axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    latency_axes.set(xlabel="ms per probe", xlim=(0, 1.2 * latency_axes.get_xlim()[1]))
    return figure


def plot_route_assignment(evaluation: Evaluation) -> Figure:
    """Return the fraction of the attempts of `evaluation` that each route decided, by quantile of probe quality."""
    figure, panels = _create_figure(row_count=len(ROUTING_MEASURE_LABELS), height_inches=5.6)
    attempts = evaluation.attempts
    pairs = attempts.pairs[attempts.usable]
    decided_by = evaluation.decisions.decided_by[attempts.usable]
    weights = balance_class_weights(pairs.genuine, pairs.weights)
    for axes, (measure, axis_label) in zip(panels, ROUTING_MEASURE_LABELS.items(), strict=True):
        values = attempts.features.quality[pairs.probes, MEASURES.index(measure)]
        edges = np.quantile(values, np.linspace(0, 1, ROUTING_BIN_COUNT + 1))
        bin_ids = np.digitize(values, edges[1:-1])
        totals = np.maximum(np.bincount(bin_ids, weights, ROUTING_BIN_COUNT), 1e-12)
        bottoms = np.zeros(ROUTING_BIN_COUNT)
        for index, (route, colour) in enumerate(_get_route_colours(evaluation).items()):
            fractions = np.bincount(bin_ids, weights * (decided_by == index), ROUTING_BIN_COUNT) / totals
            label = route if axes is panels[0] and fractions.max() >= 0.005 else None
            axes.bar(np.arange(ROUTING_BIN_COUNT) + 0.5, fractions, 0.94, bottoms, color=colour, label=label)
            bottoms = bottoms + fractions
        axes.set_xticks(range(len(edges)), [f"{edge:.2g}" for edge in edges])
        axes.set(xlabel=axis_label, ylim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(figure)
    return figure


def plot_discard_curves(evaluation: Evaluation, curves: Mapping[str, Mapping[str, DiscardCurve]]) -> Figure:
    """Return one panel per quality measure in `curves`, with one line per route of `evaluation`."""
    row_count = math.ceil(len(curves) / 3)
    figure, panels = _create_figure(column_count=3, row_count=row_count, height_inches=1.2 * row_count + 1)
    for axes, (measure, curves_by_route) in zip(panels, curves.items(), strict=False):
        for route, colour in _get_route_colours(evaluation).items():
            curve = curves_by_route[route]
            label = route if axes is panels[0] else None
            axes.plot(100 * curve.discarded_fractions, 100 * curve.error_rates, color=colour, label=label)
        axes.set_title(measure.replace("_", " "), fontsize=10)
        axes.set_ylim(0, 7)
    for axes in panels[len(curves) :]:
        axes.set_visible(False)
    figure.supxlabel("Genuine attempts discarded, lowest quality first (%)", fontsize=10)
    figure.supylabel("False rejects among the remainder (%)", fontsize=10)
    _add_legend(figure)
    return figure


def plot_reliability(evaluation: Evaluation) -> Figure:
    """Return the reliability diagram of each route's LLR and of the final LLR of `evaluation`."""
    figure, (axes,) = _create_figure()
    attempts = evaluation.attempts
    rows = np.flatnonzero(attempts.has_faces)
    pairs = attempts.pairs[rows]
    axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
    for route, colour in _get_route_colours(evaluation).items():
        llr = attempts.scored.get_evidence(route, rows).llr
        predicted, observed = compute_reliability(llr, pairs.genuine, pairs.weights)
        if len(predicted):
            axes.plot(predicted, observed, ".-", color=colour, linewidth=0.8, label=route)
    predicted, observed = compute_reliability(evaluation.decisions.llr[rows], pairs.genuine, pairs.weights)
    if len(predicted):
        axes.plot(predicted, observed, "ko--", fillstyle="none", markersize=9, linewidth=0.8, label=evaluation.name)
    axes.set(xlim=(-5, 5), ylim=(-5, 5), xlabel="Predicted LLR", ylabel="Observed log-likelihood ratio")
    _add_legend(figure)
    return figure


def write_plot(comparison: GridResult, path: Path) -> None:
    """Write the chart of `comparison` atomically to `path`, in the format that its suffix names."""
    # Component options are user input, so they must not be parsed as mathtext.
    with matplotlib.rc_context({"text.parse_math": False}), stage_atomic_write(path) as temporary_path:
        figure, panels = _create_figure(column_count=3, row_count=2, height_inches=6.5, width_inches=11)
        _draw_grid_row(panels[:3], comparison, "Equal error rate", lambda result: result.equal_error)
        # The legend is added before the second row, which repeats the labels.
        figure.legend(loc="outside right upper", frameon=False)
        _draw_grid_row(panels[3:], comparison, "Rank-1 errors", _compute_rank_one_error)
        figure.savefig(temporary_path, dpi=150)


def _compute_rank_one_error(result: RouteResult) -> float:
    return 1 - result.rank_one.count / result.rank_one.total


def _draw_grid_row(
    panels: list[Axes], comparison: GridResult, y_label: str, get_error: Callable[[RouteResult], float]
) -> None:
    """Plot `get_error` against latency, template size and removed dimensions, in the three `panels`."""
    latency_axes, size_axes, sweep_axes = panels
    for descriptor, results in comparison.by_descriptor.items():
        errors = [get_error(result) for result in results]
        latency_axes.plot([result.milliseconds for result in results], errors, ".", label=descriptor)
        size_axes.plot([result.bytes for result in results], errors, ".")
        sweep = {result.removed: get_error(result) for result in results if result.removed is not None}
        sweep_axes.plot(list(sweep), list(sweep.values()), ".-")
    front = comparison.find_pareto_front()
    points = ([result.milliseconds for result in front], [get_error(result) for result in front])
    latency_axes.plot(*points, "k*--", markersize=14, fillstyle="none", linewidth=0.8, label="Pareto front")
    latency_axes.set(xlabel="Milliseconds per face", ylabel=y_label)
    size_axes.set(xlabel="Bytes per template")
    sweep_axes.set(xlabel="Dimensions removed", xlim=(-0.02, 0.52))
    for axes in (latency_axes, size_axes):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    latency_axes.yaxis.set_major_formatter(PercentFormatter(1))
    sweep_axes.xaxis.set_major_formatter(PercentFormatter(1))


def _create_figure(
    column_count: int = 1, row_count: int = 1, height_inches: float = 4.2, width_inches: float = REPORT_WIDTH_INCHES
) -> tuple[Figure, list[Axes]]:
    figure = Figure((width_inches, height_inches), layout="constrained")
    panels = list(figure.subplots(row_count, column_count, squeeze=False, sharey=True).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return figure, panels


def _add_legend(figure: Figure) -> None:
    """Add the legend or, if nothing was plotted, a title that says why."""
    if any(axes.get_legend_handles_labels()[1] for axes in figure.axes):
        figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    else:
        figure.suptitle("Too few errors to plot a curve", fontsize=10)


def _get_route_colours(evaluation: Evaluation) -> dict[str, str]:
    return dict(zip(evaluation.bundle.routes, cycle(COLOURS)))
