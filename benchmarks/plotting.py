"""Draws each contender's speed against size, relative to the fastest peer's."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from peers import CACHE
from running import Times, readable

COLUMNS = 3


def install() -> None:
    site = CACHE / f"matplotlib-{sys.implementation.cache_tag}"
    if importlib.util.find_spec("matplotlib"):
        return
    if not site.exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--target", str(site), "matplotlib"]
        subprocess.run(pip, check=True, stdout=sys.stderr)
    sys.path.append(str(site))


def draw(panels: dict[str, dict[str, Times]], path: Path) -> None:
    """Each panel has a title, and a ratio for each contender and size."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = min(len(panels), COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(4.6 * columns, 3.4 * rows), layout="constrained")
    for place, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for name, ratios in curves.items():
            style = {"color": "black", "linewidth": 2.5} if name == "allfold" else {}
            axes.plot(list(ratios), list(ratios.values()), marker=".", label=name, **style)
        axes.set_xscale("log", base=2)
        ticks = list(curves["allfold"])[::2]
        axes.set_xticks(ticks, list(map(readable, ticks)))
        axes.set(title=title, ylim=0, ylabel="speed over the fastest peer's")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
