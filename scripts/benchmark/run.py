"""Measures spawnsafe beside its peers, prints the tables of docs/performance.md, and says which targets hold.

    python scripts/benchmark/run.py [--only TABLE ...] [--rows TEXT] [--rounds N] [--small] [--plot FILE]

The peers take turns, in fresh parents, and medians are printed. On Windows and macOS only the table `spares`
runs. The tables `project`, `project-growth` and `inherit` need transformers and lightning.
The exit code is 1 if a target is missed.
"""

import argparse
import collections
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

PROGRAMS = dict.fromkeys(("start", "training", "rate"), "one_loader.py") | {"project": "one_project.py"}
VARIABLES = {"opt-in": {"SPAWNSAFE": "1"}, "opt-in-warm": {"SPAWNSAFE": "1", "SPAWNSAFE_WARM": "1"}}
UNITS = {"memory": (1e6, "MB"), "peak": (1e6, "MB"), "rate": (1, "/s")}
IMPORT_TIME = "import time; t = time.time(); import {}; print('{{\"time\": %f}}' % (time.time() - t))"


class Work(NamedTuple):
    kind: str
    size: int = 0
    processes: int = 8
    rounds: int = 1  # more for work that is quick, or whose target is narrow


class Run(NamedTuple):
    work: Work
    way: str


Figures = dict[Run, dict[str, float]]


class Row(NamedTuple):
    """Compares one of our ways with peers. The ratio is how many times better it is than the first of them."""

    title: str
    work: Work
    ours: str
    peers: tuple[str, ...]
    metric: str = "time"
    at_least: float | None = None

    def runs(self) -> list[Run]:
        return [Run(self.work, way) for way in (["all"] if self.metric == "rate" else [*self.peers, self.ours])]

    def values(self, figures: Figures) -> dict[str, float]:
        if self.metric == "rate":  # one run measures all ways
            return figures[self.runs()[0]]
        return {run.way: figures[run][self.metric] for run in self.runs()}


class Growth(NamedTuple):
    """Compares a way with itself at ten times the size. No metric may grow by more than `at_most` times."""

    title: str
    small: Work
    large: Work
    way: str
    metrics: tuple[str, ...]
    at_most: float = 13

    def runs(self) -> list[Run]:
        return [Run(self.small, self.way), Run(self.large, self.way)]


def tenfold(title: str, work: Work, field: str, way: str, metrics: tuple[str, ...], at_most: float = 13) -> Growth:
    return Growth(title, work, work._replace(**{field: 10 * getattr(work, field)}), way, metrics, at_most)


START, RATE = Work("start", 200_000), Work("rate", 100, 2)
METHODS, LAUNCHERS = ("spawn", "forkserver", "fork"), ("torch", "cloudpickle")
PROJECT, SMALL_PROJECT = Work("project", 50_000, 4), Work("project", 100, 4)
NOTHING = Work("nothing", rounds=3)
TWO_RANKS = Work("frameworks", processes=2, rounds=3)
LOADER_GROWTH, LAUNCH_GROWTH = ("later", "memory"), ("time", "memory", "peak")
TABLES: dict[str, list[Row] | list[Growth]] = {
    "workers": [
        Row("`get_context()`, first epoch", START, "context", METHODS, "first", 5),
        Row("`get_context()`, later epochs", START, "context", METHODS, "later", 30),
        Row("`get_context()`, end of an epoch", START, "context", METHODS, "end"),
        Row("`get_context()`, workers' memory", START, "context", METHODS, "memory", 4),
        Row("`SPAWNSAFE=1`, each epoch", START, "opt-in", METHODS, "later", 2),
        Row("`SPAWNSAFE=1`, workers' memory", START, "opt-in", METHODS, "memory", 2),
        Row("`SPAWNSAFE=1 SPAWNSAFE_WARM=1`, later epochs", START, "opt-in-warm", METHODS, "later", 30),
        Row("`get_context()`, batches once running", RATE, "context", ("spawn",), "rate", 0.97),
        Row("`SPAWNSAFE=1`, batches once running", RATE, "opt-in", ("spawn",), "rate", 0.97),
    ],
    "workers-growth": [
        tenfold("dataset, to 2,000,000 paths and 2.56 GB", START, "size", "context", LOADER_GROWTH),
        tenfold("workers, to 40", START._replace(processes=4), "processes", "context", LOADER_GROWTH),
    ],
    "project": [
        Row("later epochs, 100 records", SMALL_PROJECT, "context", ("fork",), "later", 1 / 2.5),
        Row("later epochs, 50,000 records", PROJECT, "context", ("fork",), "later", 1 / 7),
        Row("memory of all processes", PROJECT, "context", ("fork",), "memory", 1 / 1.3),
        Row("first epoch", PROJECT, "context", ("spawn",), "first", 5),
    ],
    "project-growth": [tenfold("records, to 500,000", PROJECT, "size", "context", LOADER_GROWTH)],
    "launch": [
        Row("no arguments", NOTHING, "spawnsafe", LAUNCHERS),
        Row("1 MB array", Work("bytes", 1 << 20), "spawnsafe", LAUNCHERS),
        Row("512 MB array", Work("bytes", 512 << 20), "spawnsafe", LAUNCHERS),
        Row("512 MB array, ranks' memory", Work("bytes", 512 << 20), "spawnsafe", LAUNCHERS, "memory"),
        Row("warm, first launch", NOTHING, "warm", LAUNCHERS),
        Row("warm, later launches", NOTHING, "warm-again", LAUNCHERS, at_least=80),
        Row(
            "warm, later launches with an optimizer and a DDP step", Work("step"), "warm-again", ("torch",), at_least=20
        ),
        Row("a million objects, parent's CPU time", Work("objects", 10**6), "spawnsafe", LAUNCHERS, "cpu"),
        Row("a model with 2,000 tensors", Work("model", 2000), "spawnsafe", LAUNCHERS),
        Row("import, against torch's", Work("import", rounds=3), "spawnsafe", ("torch",)),
    ],
    # Later warm launches, where the ranks' imports don't hide how the rest grows.
    "launch-growth": [
        tenfold("objects, to 1,000,000", Work("objects", 10**5, 2), "size", "warm-again", LAUNCH_GROWTH),
        tenfold("depth, to 1,000,000", Work("depth", 10**5, 2), "size", "warm-again", LAUNCH_GROWTH),
        tenfold(
            "tensors, to 100,000 under 1024 open files", Work("tensors", 10**4, 2), "size", "warm-again", LAUNCH_GROWTH
        ),
        tenfold("bytes, to 500 MB", Work("bytes", 50 * 10**6, 2), "size", "warm-again", LAUNCH_GROWTH),
        tenfold("ranks, to 40", Work("nothing", 0, 4), "processes", "warm-again", LAUNCH_GROWTH),
        tenfold(
            "memmap, from 400 MB to 4 GB", Work("memmap", 4 * 10**8, 2, 3), "size", "warm-again", LAUNCH_GROWTH, 1.3
        ),
    ],
    "inherit": [
        Row("off, 2 cold ranks", TWO_RANKS, "spawnsafe", ("torch",), at_least=0.95),
        Row("on, 2 cold ranks", TWO_RANKS, "inherit", ("spawnsafe", "torch"), at_least=1 / 1.1),
        Row("on, a later warm launch of 8 ranks", Work("frameworks"), "warm-again-inherit", ("torch",), at_least=25),
    ],
    "spares": [
        Row("`get_context()`, first epoch", Work("training", 20_000, 4), "context", ("spawn",), "first"),
        Row("`get_context()`, later epochs", Work("training", 20_000, 4), "context", ("spawn",), "later", 3),
    ],
}
HEADINGS = {"forkserver": "forkserver, torch preloaded", "spawnsafe": "spawnsafe without `inherit`"}
HEADINGS |= {"later": "Later epochs", "time": "Time", "memory": "Memory", "peak": "Parent's peak memory"}


def measure(run: Run, small: bool) -> dict[str, float]:
    kind, size, processes, _ = run.work
    if small:
        size, processes = size // 100, max(1, processes // 4)
    program = Path(__file__).with_name(PROGRAMS.get(kind, "one_launch.py"))
    arguments = ["-c", IMPORT_TIME.format(run.way)] if kind == "import" else [program, run.way, kind, size, processes]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SPAWNSAFE")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment |= {"PYTHONWARNINGS": "ignore:This DataLoader will create", **VARIABLES.get(run.way, {})}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        output = subprocess.check_output([sys.executable, *map(str, arguments)], cwd=folder, env=environment)
    return json.loads(output.splitlines()[-1])


def medians(runs: list[Run], rounds: int | None, small: bool) -> Figures:
    samples = collections.defaultdict(list)
    for done in range(rounds or max(run.work.rounds for run in runs)):
        for run in dict.fromkeys(runs):
            if done < (rounds or run.work.rounds):
                samples[run].append(measure(run, small))
    return {run: {key: statistics.median(s[key] for s in some) for key in some[0]} for run, some in samples.items()}


def shown(value: float, metric: str) -> str:
    scale, unit = UNITS.get(metric, (1, "s"))
    return f"{value / scale:,.0f} {unit}" if value / scale >= 100 else f"{value / scale:.3g} {unit}"


def verdict(target: str, holds: bool) -> str:
    return f"{target}: {'holds' if holds else 'MISSED'}"


def comparison_table(rows: list[Row], figures: Figures) -> list[list[str]]:
    peers = list(dict.fromkeys(peer for row in rows for peer in row.peers))
    table = [["", *(HEADINGS.get(peer, peer) for peer in peers), "spawnsafe", "Times better", "Target"]]
    for row in rows:
        values = row.values(figures)
        ratio = (values[row.peers[0]] / values[row.ours]) ** (-1 if row.metric == "rate" else 1)
        cells = [shown(values[peer], row.metric) if peer in row.peers else "" for peer in peers]
        target = verdict(f"{row.at_least:.2g}", ratio >= row.at_least) if row.at_least else ""
        table.append([row.title, *cells, shown(values[row.ours], row.metric), f"{ratio:.3g}", target])
    return table


def growth_table(rows: list[Growth], figures: Figures) -> list[list[str]]:
    table = [["Ten times the", *(HEADINGS[metric] for metric in rows[0].metrics), "Target"]]
    for row in rows:
        small, large = (figures[run] for run in row.runs())
        ratios = {metric: large[metric] / small[metric] for metric in row.metrics}
        cells = [f"{shown(large[metric], metric)}, {ratio:.1f}x" for metric, ratio in ratios.items()]
        table.append([row.title, *cells, verdict(f"{row.at_most}x", max(ratios.values()) <= row.at_most)])
    return table


def plot(rows: list[Row], figures: Figures, path: Path) -> None:
    """Draw the times of the launches."""
    from matplotlib import pyplot

    rows = [row for row in rows if row.metric == "time" and row.peers == LAUNCHERS][::-1]
    figure, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    for place, (name, colour) in enumerate(
        {"torch": "#777777", "cloudpickle": "#bbbbbb", "spawnsafe": "#1f77b4"}.items()
    ):
        seconds = [figures[row.runs()[place]]["time"] for row in rows]
        positions = [index + 0.27 * (1 - place) for index in range(len(rows))]
        axes.bar_label(axes.barh(positions, seconds, 0.26, label=name, color=colour), fmt="%.3g", padding=2, fontsize=8)
    axes.set(yticks=range(len(rows)), yticklabels=[row.title for row in rows])
    axes.set(xlabel="seconds until all 8 ranks are in fn")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    available = [name for name in TABLES if (name == "spares") != (sys.platform == "linux")]
    parser.add_argument("--only", nargs="+", choices=available, default=available, help="the tables to measure")
    parser.add_argument("--rows", default="", metavar="TEXT", help="only the rows whose title has this text")
    parser.add_argument(
        "--rounds", type=int, help="runs for each figure; by default 1, or 3 where the target is narrow"
    )
    parser.add_argument("--small", action="store_true", help="try the benchmark out on tiny sizes, and miss no target")
    parser.add_argument("--plot", type=Path, help="draw the table `launch` into this file; needs matplotlib")
    options = parser.parse_args()
    chosen = {name: rows for name in options.only if (rows := [r for r in TABLES[name] if options.rows in r.title])}
    if not chosen or (options.rounds is not None and options.rounds < 1):
        parser.error("no row has that text in its title" if not chosen else "--rounds must be at least 1")
    began, missed = time.monotonic(), []
    for name, rows in chosen.items():
        figures = medians([run for row in rows for run in row.runs()], options.rounds, options.small)
        heading, *body = (comparison_table if isinstance(rows[0], Row) else growth_table)(rows, figures)
        print(f"<!-- {name} -->")
        for cells in (heading, ["---"] * len(heading), *body):
            print(f"| {' | '.join(cells)} |")
        print(flush=True)
        missed += [f"{name}: {cells[0]}" for cells in body if cells[-1].endswith("MISSED")]
        if name == "launch" and options.plot:
            plot(rows, figures, options.plot)
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(f"{machine}, torch {version('torch')}; {(time.monotonic() - began) / 60:.0f} minutes.")
    print("\n  ".join(["Missed:", *missed]) if missed else "Every target holds.")
    return 1 if missed and not options.small else 0


if __name__ == "__main__":
    sys.exit(main())
