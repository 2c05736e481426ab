"""Write an evaluation as one self-contained HTML page, which contains no photo."""

import base64
import io
from collections.abc import Mapping
from datetime import datetime
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib

from faceroute.evaluation import plots, tables
from faceroute.evaluation.discard import INITIAL_ERROR_RATE, DiscardCurve, compute_discard_curves
from faceroute.evaluation.evaluate import Evaluation
from faceroute.runtime.files import write_atomically
from faceroute.training.inheritance import get_shipped_name


def write_report(evaluation: Evaluation, path: Path, title: str, bundle_name: str | None = None) -> None:
    """Write the report of `evaluation` atomically to `path`.

    `title` names the dataset. `bundle_name` defaults to the bundle's shipped name, if it has one.
    """
    curves = compute_discard_curves(evaluation.attempts, evaluation.bundle.measures)
    area_table = [["Measure", *evaluation.bundle.routes]]
    for measure, curves_by_route in curves.items():
        area_table.append([measure, *(f"{curve.relative_area:.2f}" for curve in curves_by_route.values())])
    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    page = template.render(
        title=title,
        bundle_name=bundle_name or get_shipped_name(evaluation.bundle),
        date=datetime.now().astimezone(),
        evaluation=evaluation,
        chart_urls=_render_charts(evaluation, curves),
        tables=tables,
        area_table=area_table,
        initial_error_rate=INITIAL_ERROR_RATE,
    )
    write_atomically(path, page.encode(errors="replace"))


def _render_charts(evaluation: Evaluation, curves: Mapping[str, Mapping[str, DiscardCurve]]) -> dict[str, str]:
    """Return, by name, the SVG data URL of each chart that there are enough pairs for."""
    genuine = evaluation.attempts.pairs.genuine[evaluation.attempts.usable]
    figures = {}
    urls = {}
    # Route names are user input, so they must not be parsed as mathtext.
    with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "faceroute"}):
        if len(genuine):
            figures["routing"] = plots.plot_route_assignment(evaluation)
        if curves:
            figures["discard"] = plots.plot_discard_curves(evaluation, curves)
        if genuine.any() and not genuine.all():
            figures["cost"] = plots.plot_accuracy_against_cost(evaluation)
            figures["det"] = plots.plot_det_curves(evaluation)
            figures["reliability"] = plots.plot_reliability(evaluation)
        for name, figure in figures.items():
            buffer = io.BytesIO()
            figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
            urls[name] = "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
    return urls
