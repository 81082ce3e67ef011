"""Draws the README's chart from the rows that `frontier.py` measured."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from frontier import Row

OURS, THEIRS, INK = "#0b7285", "#e8590c", "#495057"


def draw(tables: dict[str, dict[str, "Row"]], path: Path) -> None:
    import matplotlib.pyplot as plt
    from matplotlib.ticker import PercentFormatter

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lowtide", "font.size": 9})
    figure, axes = plt.subplots(1, len(tables), figsize=(10, 2.9), sharey=True, squeeze=False)
    for plot, (title, rows) in zip(axes[0], tables.items(), strict=True):
        points = {name: (row.peak / rows["plain"].peak, row.extra) for name, row in rows.items()}
        ours = sorted(point for name, point in points.items() if name.startswith("lowtide"))
        peers = [point for name, point in points.items() if f"lowtide at {name}" in points]
        plot.plot(*zip(*peers, strict=True), "s", color=THEIRS, label="torch.utils.checkpoint")
        plot.plot(*zip(*ours, strict=True), "o", color=OURS, label="lowtide, at the same peak")
        plot.axhline(0, color=INK, linewidth=0.5)
        plot.set(title=title, xlim=(0, 1), xticks=[0.25, 0.5, 0.75])
        plot.spines[["top", "right"]].set_visible(False)
        for axis in (plot.xaxis, plot.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes[0, 0].set_ylabel("extra step time")
    figure.supxlabel("peak memory, as a share of the plain step's", fontsize=9)
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="upper center", ncols=2, frameon=False
    )
    figure.tight_layout(rect=(0, 0, 1, 0.92))
    figure.savefig(
        path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
    )
