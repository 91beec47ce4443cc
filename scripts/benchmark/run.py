"""spawnsafe beside torch's spawn and the cloudpickle workaround. Linux only.

    python scripts/benchmark/run.py [--rounds 3] [--only compare|growth] [--plot docs/benchmark.png]

The launchers take turns, each figure comes from a fresh parent, and medians are printed.
"""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ONE_FIGURE = Path(__file__).with_name("one_figure.py")
UNITS = {"time": (1, "s"), "cpu": (1, "s"), "memory": (1e6, "MB"), "peak": (1e6, "MB")}


class Work(NamedTuple):
    kind: str
    size: int = 0
    ranks: int = 8


class Row(NamedTuple):
    title: str
    work: Work
    ours: str = "spawnsafe"
    metric: str = "time"
    peers: tuple[str, ...] = ("torch", "cloudpickle")


COMPARISON = [
    Row("no arguments", Work("nothing")),
    Row("1 MB array", Work("bytes", 1 << 20)),
    Row("512 MB array", Work("bytes", 512 << 20)),
    Row("512 MB array, ranks' memory (PSS)", Work("bytes", 512 << 20), metric="memory"),
    Row("warm, first launch", Work("nothing"), "warm"),
    Row("warm, later launches", Work("nothing"), "warm-again"),
    Row("a million objects, parent's CPU time", Work("objects", 10**6), metric="cpu"),
    Row("a model with 2,000 tensors", Work("model", 2000)),
    Row("a DataLoader epoch, SPAWNSAFE=1", Work("epoch", 2000), "opt-in", peers=("torch",)),
    Row("import, against torch's", Work("import"), peers=("torch",)),
]
# Measured on a later warm launch, where the ranks' imports don't hide how the rest grows.
GROWTH = {
    "objects": (Work("objects", 10**5, 2), Work("objects", 10**6, 2)),
    "depth": (Work("depth", 10**5, 2), Work("depth", 10**6, 2)),
    "tensors, under 1024 open files": (Work("tensors", 10**4, 2), Work("tensors", 10**5, 2)),
    "bytes": (Work("bytes", 50 << 20, 2), Work("bytes", 500 << 20, 2)),
    "ranks": (Work("nothing", 0, 4), Work("nothing", 0, 40)),
}
Figures = dict[tuple[Work, str], dict[str, float]]


def measure(work: Work, launcher: str) -> dict[str, float]:
    command = [str(ONE_FIGURE), launcher, *map(str, work)]
    if work.kind == "import":
        command = [
            "-c",
            f"import time; t = time.time(); import {launcher}; print('{{\"time\": %f}}' % (time.time() - t))",
        ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SPAWNSAFE")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if launcher == "opt-in":
        environment["SPAWNSAFE"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(subprocess.check_output([sys.executable, *command], cwd=folder, env=environment))


def medians(runs: list[tuple[Work, str]], rounds: int) -> Figures:
    samples = collections.defaultdict(list)
    for _ in range(rounds):
        for run in dict.fromkeys(runs):
            samples[run].append(measure(*run))
    return {run: {key: statistics.median(s[key] for s in some) for key in some[0]} for run, some in samples.items()}


def shown(value: float, metric: str) -> str:
    scale, unit = UNITS[metric]
    return f"{value / scale:,.0f} {unit}" if value / scale >= 100 else f"{value / scale:.3g} {unit}"


def compare(rows: list[Row], rounds: int) -> Figures:
    runs = [(row.work, launcher) for row in rows for launcher in (*row.peers, row.ours)]
    figures = medians(runs, rounds)
    print("| Work | torch | cloudpickle | spawnsafe | torch / spawnsafe |\n|---|---|---|---|---|")
    for row in rows:
        values = {launcher: figures[row.work, launcher][row.metric] for launcher in (*row.peers, row.ours)}
        cells = [
            shown(values[name], row.metric) if name in values else "" for name in ("torch", "cloudpickle", row.ours)
        ]
        print(f"| {row.title} | {' | '.join(cells)} | {values['torch'] / values[row.ours]:.2f} |", flush=True)
    return figures


def growth(rounds: int) -> None:
    figures = medians([(work, "warm-again") for pair in GROWTH.values() for work in pair], rounds)
    print("\n| Ten times the | Up to | Time | Ranks' memory | Parent's peak memory |\n|---|---|---|---|---|")
    for title, pair in GROWTH.items():
        small, large = (figures[work, "warm-again"] for work in pair)
        cells = [f"{shown(large[m], m)}, {large[m] / small[m]:.1f}x" for m in ("time", "memory", "peak")]
        print(f"| {title} | {pair[1].size or pair[1].ranks:,} | {' | '.join(cells)} |")


def plot(figures: Figures, path: Path) -> None:
    from matplotlib import pyplot

    rows = [
        row for row in COMPARISON if row.metric == "time" and len(row.peers) == 2 and (row.work, row.ours) in figures
    ][::-1]
    figure, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    for offset, name, colour in (
        (0.27, "torch", "#777777"),
        (0, "cloudpickle", "#bbbbbb"),
        (-0.27, "spawnsafe", "#1f77b4"),
    ):
        seconds = [figures[row.work, row.ours if name == "spawnsafe" else name]["time"] for row in rows]
        bars = axes.barh([index + offset for index in range(len(rows))], seconds, 0.26, label=name, color=colour)
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
    axes.set(
        yticks=range(len(rows)), yticklabels=[row.title for row in rows], xlabel="seconds until all 8 ranks are in fn"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["compare", "growth"])
    parser.add_argument("--rows", default="", metavar="TEXT", help="compare only the rows whose title has this text")
    parser.add_argument("--plot", type=Path, help="draw the comparison into this file; needs matplotlib")
    options = parser.parse_args()
    if options.only != "growth":
        figures = compare([row for row in COMPARISON if options.rows in row.title], options.rounds)
        if options.plot:
            plot(figures, options.plot)
    if options.only != "compare":
        growth(options.rounds)


if __name__ == "__main__":
    main()
