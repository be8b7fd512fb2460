"""The geometry of the report's two charts, whose size does not depend on the number of groups."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlflow_spark_groups.report.summary import Groups

# The plot's edges, in the pixels of the SVG in templates/chart.html.
LEFT, RIGHT, TOP, BOTTOM = 56, 444, 10, 162
BARS = 36
DOT = 4  # pixels; groups that fall within one dot are drawn once, darker


class Axis(NamedTuple):
    label: str
    ticks: np.ndarray
    pixels: np.ndarray  # of the ticks


class Chart(NamedTuple):
    title: str
    note: str
    x: Axis
    y: Axis
    paths: list[tuple[str, float, str]]  # CSS class, opacity and SVG path data


def charts(groups: Groups) -> Iterator[Chart]:
    """The headline metric's histogram, and its scatter against group size, where there are scores to draw."""
    scored = groups.is_group & np.isfinite(groups.score)
    if scored.sum() < 2:
        return
    scores, rejected, rows = groups.score[scored], groups.status["rejected"][scored], groups.rows[scored]
    limits, metric = _limits(scores), groups.headline
    left_out = {
        "beyond the axis, drawn at its edge": ((scores < limits[0]) | (scores > limits[1])).sum(),
        f"with no {metric}": (groups.is_group & ~scored).sum(),
    }
    note = "; ".join(f"{count:,} {what}" for what, count in left_out.items() if count)
    note = f"{'Lower' if groups.lower_is_better else 'Higher'} is better. {note}{note and '.'}"
    yield _histogram(scores, rejected, limits, metric, note)
    if (sized := rows > 0).any():
        yield _scatter(scores[sized], rows[sized], rejected[sized], limits, metric)


def _limits(scores: np.ndarray) -> tuple[float, float]:
    """A range that shows the bulk of the scores, so that one r2 of -10,000 does not flatten the rest."""
    least, first, third, most = np.quantile(np.clip(scores, -1e150, 1e150), [0, 0.25, 0.75, 1])
    reach = 3 * (third - first) or np.inf
    low, high = max(least, first - reach), min(most, third + reach)
    margin = size * 1e-3 if (size := max(abs(low), abs(high))) > 1e-150 else 1
    return (low - margin, high + margin) if high - low < margin else (low, high)


def _axis(label: str, limits: tuple[float, float], edges: tuple[int, int], least_step: float = 0) -> Axis:
    """An axis with about five ticks, at round numbers."""
    rough = (limits[1] - limits[0]) / 5
    steps = 10 ** np.floor(np.log10(rough)) * np.array([1, 2, 5, 10])
    step = max(steps[steps >= rough][0], least_step)
    ticks = np.arange(np.ceil(limits[0] / step), np.floor(limits[1] / step) + 1) * step + 0.0  # not -0.0
    return Axis(label, ticks, np.interp(ticks, limits, edges))


def _histogram(
    scores: np.ndarray, rejected: np.ndarray, limits: tuple[float, float], metric: str, note: str
) -> Chart:
    x = np.interp(scores, limits, (LEFT, RIGHT))  # which puts outliers on the edge
    totals, edges = np.histogram(x, BARS, (LEFT, RIGHT))
    kept, _ = np.histogram(x[~rejected], BARS, (LEFT, RIGHT))
    paths = []
    for status, counts, drawn in (("rejected", totals, totals > kept), ("ok", kept, kept > 0)):
        tops = np.interp(counts, (0, totals.max()), (BOTTOM, TOP)).clip(max=BOTTOM - 1)
        bars = (
            f"M{edges[i]:.1f} {BOTTOM}V{tops[i]:.1f}H{edges[i + 1] - 1:.1f}V{BOTTOM}z"
            for i in np.flatnonzero(drawn)
        )
        paths.append((f"bar {status}", 1.0, "".join(bars)))
    y_axis = _axis("groups", (0, totals.max()), (BOTTOM, TOP), least_step=1)
    return Chart(f"Distribution of {metric}", note, _axis(metric, limits, (LEFT, RIGHT)), y_axis, paths)


def _scatter(
    scores: np.ndarray, rows: np.ndarray, rejected: np.ndarray, limits: tuple[float, float], metric: str
) -> Chart:
    low, high = np.log10(rows.min()) - 0.05, np.log10(rows.max()) + 0.05
    x, y = np.interp(np.log10(rows), (low, high), (LEFT, RIGHT)), np.interp(scores, limits, (BOTTOM, TOP))
    cells = np.rint(x / DOT).astype(int) * BOTTOM + np.rint(y / DOT).astype(int)
    paths = []
    for status, among in (("ok", ~rejected), ("rejected", rejected)):
        counts = np.bincount(cells[among])
        shades = np.ceil(3 * np.log1p(counts) / np.log1p(counts.max(initial=1)) - 1e-9)
        for shade in (1, 2, 3):
            dots = (
                f"M{cell // BOTTOM * DOT} {cell % BOTTOM * DOT}h0" for cell in np.flatnonzero(shades == shade)
            )
            paths.append((f"dots {status}", 0.15 + shade / 4, "".join(dots)))
    # The median line has a point for each twelfth of the axis that holds five groups or more.
    band = ((x - LEFT) * 12 / (RIGHT - LEFT)).astype(int)
    bands = [band == i for i in np.flatnonzero(np.bincount(band) >= 5)]
    points = "L".join(f"{x[among].mean():.0f} {np.median(y[among]):.0f}" for among in bands)
    paths.append(("median", 1.0, points and f"M{points}"))

    ticks = np.outer(10.0 ** np.arange(13), [1, 2, 5] if high - low < 3 else [1]).ravel()
    if len(ticks := ticks[(ticks >= 10**low) & (ticks <= 10**high)]) < 2:
        ticks = np.unique([rows.min(), rows.max()])
    x_axis = Axis(
        "rows in the group (log scale)", ticks, np.interp(np.log10(ticks), (low, high), (LEFT, RIGHT))
    )
    note = "Darker dots hold more groups. The line is the median."
    return Chart(f"{metric} against group size", note, x_axis, _axis(metric, limits, (BOTTOM, TOP)), paths)
