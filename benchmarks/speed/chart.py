"""Draw the README's bar chart."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

FACEROUTE_COLOUR = "#1f6fb2"
PEER_COLOUR = "#8a8f98"


def draw_chart(table: Sequence[Sequence[str]], title: str, output_path: Path) -> None:
    """Draw the mean latency and best accuracy of each system in `table`, a decision table of the `speed` benchmark."""
    header, *data_rows = table
    rows = [dict(zip(header, row, strict=True)) for row in data_rows]
    rows.sort(key=lambda row: -float(row["Mean ms"]))
    systems = [row["System"] for row in rows]
    colours = [FACEROUTE_COLOUR if system.startswith("faceroute") else PEER_COLOUR for system in systems]
    labels = [f"{float(row['Mean ms']):.1f} ms, {row['Best accuracy']} correct" for row in rows]

    figure = Figure(figsize=(8, 0.36 * len(rows) + 0.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(systems, [float(row["Mean ms"]) for row in rows], color=colours)
    axes.bar_label(bars, labels, padding=4)
    axes.set_title(title, loc="left", fontsize=10)
    axes.margins(x=0.35)
    axes.tick_params(left=False, bottom=False, labelbottom=False)
    axes.spines[:].set_visible(False)
    figure.savefig(output_path, dpi=110)
