"""The results as Markdown and as a plot."""

import platform
import re
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.harness import CORES

HEADER = (
    "| Job | Peer | Ours | Peer's | Peer / ours | Target | | Peak MB, ours / peer's |\n"
    "|---|---|--:|--:|--:|--:|---|--:|"
)


def machine():
    facts = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    versions = ", ".join(
        f"{name} {metadata.version(name)}" for name in ("mlflow", "pyspark", "scikit-learn", "pandas")
    )
    memory = psutil.virtual_memory().total / 2**30
    return f"{CORES} cores of {named[1] if named else platform.machine()}, {memory:.0f} GiB; {versions}"


def _amount(value, unit):
    if unit != "s":
        return f"{value:,.0f} {unit}"
    scale, name = (1, "s") if value >= 0.1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{value * scale:.3g} {name}"


def line(row):
    memory = " / ".join(f"{mb:,.0f}" for mb in (row.memory, row.peer_memory) if mb)
    ratio = f"{row.ratio:.2f}" if row.ratio < 10 else f"{row.ratio:,.0f}"
    target = "" if row.target is None else f"{row.target:.3g}"
    cells = (
        row.job,
        row.peer,
        _amount(row.ours, row.unit),
        _amount(row.theirs, row.unit),
        ratio,
        target,
        row.verdict,
        memory,
    )
    return f"| {' | '.join(cells)} |"


def markdown(results):
    sections = (f"### {name}\n\n{HEADER}\n" + "\n".join(map(line, rows)) for name, rows in results.items())
    return "\n\n".join([machine(), *sections]) + "\n"


def plot(curve, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, points in curve.items():
        axes.loglog(*zip(*sorted(points), strict=True), marker="o", label=name)
    axes.set(xlabel="groups (20 rows each)", ylabel="seconds to train, then score")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
