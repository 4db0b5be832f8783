"""Puts the tables of the last `make bench` into the docs, and redraws their chart.

A table goes between `<!-- KEY.DEVICE -->` and `<!-- end -->`. One that was not run stays as it is.
"""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.tables import RESULTS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
SLOT = re.compile(r"(<!-- ([\w-]+\.(?:cpu|cuda)) -->\n).*?(<!-- end -->)", re.DOTALL)
SUMMARY_ROW = re.compile(
    r"^\| \[(.+?)\]\(#.+?\) \| (CPU|GPU) \| .+ \| ([\d.,]+)× \|$", re.MULTILINE
)
COLOURS = {"CPU": "#3b6ea5", "GPU": "#d9822b"}


def filled(slot: re.Match[str]) -> str:
    table = RESULTS / f"{slot[2]}.md"
    return f"{slot[1]}{table.read_text()}{slot[3]}" if table.exists() else slot[0]


def draw(rows: list[tuple[str, str, str]]) -> Figure:
    """A bar for each row of the page's summary."""
    figure = Figure(figsize=(8, 0.3 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    for device, colour in COLOURS.items():
        chosen = {place: row[2] for place, row in enumerate(rows) if row[1] == device}
        widths = [float(ratio.replace(",", "")) - 1 for ratio in chosen.values()]
        bars = axes.barh(list(chosen), widths, left=1, color=colour, label=device)
        axes.bar_label(bars, [f"{ratio}×" for ratio in chosen.values()], padding=3)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set(xscale="log", xlabel="varlen's speed over the peer's")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


if __name__ == "__main__":
    for page in PAGE.parent.glob("*.md"):
        page.write_text(SLOT.sub(filled, page.read_text()))
    summary = SUMMARY_ROW.findall(PAGE.read_text())
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "varlen"}):
        metadata = {"Date": None, "Creator": None}
        draw(summary).savefig(PAGE.with_suffix(".svg"), metadata=metadata)
