"""The geometry of the report's charts, whose size does not depend on the number of groups."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from mlflow_spark_groups.pack.groups_table import METRIC
from mlflow_spark_groups.report.summary import TRAIN, Groups, better

# The plot's edges, in the pixels of the SVG in templates/chart.html.
LEFT, RIGHT, TOP, BOTTOM = 56, 444, 10, 162
BARS = 36
DOT = 4  # pixels; groups that fall within one dot are drawn once, darker
# What each colour means, in the order of drawing. A group has the last that applies.
COLOURS = {
    "ok": "ok",
    "carried": "carried from base",
    "kept": "kept: its refit gave no model",
    "rejected": "rejected",
}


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
    legend: tuple[tuple[str, str], ...] = ()  # CSS class and meaning


def charts(groups: Groups) -> Iterator[Chart]:
    """For the headline metric, a histogram and a scatter against group size.

    A base may have been measured in another way, so the groups that lack the metric get charts of their own.
    """
    if not groups.headline:
        return
    colours = np.zeros(len(groups.table), np.int8)
    for code, rows in enumerate(
        (groups.where("origin", "carried"), groups.is_kept, groups.status["rejected"])
    ):
        colours[rows] = code + 1
    # A null was never measured, whereas NaN is undefined, as r2 is on one row.
    others = groups.is_group & pc.is_null(groups.table[METRIC + groups.headline]).to_numpy()
    is_on_training_rows = groups.headline.startswith(TRAIN)
    twin = groups.headline.removeprefix(TRAIN) if is_on_training_rows else TRAIN + groups.headline
    second = groups.first_metric(others, twin)
    elsewhere = others & np.isfinite(groups.metric(second))
    aside = f"{elsewhere.sum():,} were measured by {second} instead" if second else ""
    yield from _pair(groups, groups.headline, groups.is_group & ~elsewhere, colours, aside)
    yield from _pair(groups, second, elsewhere, colours, f"these have no {groups.headline}")


def _pair(groups: Groups, metric: str, among: np.ndarray, colours: np.ndarray, aside: str) -> Iterator[Chart]:
    scores = groups.metric(metric)
    scored, total = among & np.isfinite(scores), groups.is_group.sum()
    if (count := scored.sum()) < 2:
        return
    scores, colours, rows = scores[scored], colours[scored], groups.rows[scored]
    limits = _limits(scores)
    lacking, beyond = among.sum() - count, ((scores < limits[0]) | (scores > limits[1])).sum()
    notes = [
        aside,
        lacking and f"{lacking:,} have no {metric}",
        beyond and f"{beyond:,} lie beyond the axis, drawn at its edge",
    ]
    sentences = [f"{better(metric)} is better", "; ".join(filter(None, notes))]
    note = " ".join(f"{text[0].upper()}{text[1:]}." for text in sentences if text)
    legend = tuple(item for item, used in zip(COLOURS.items(), np.bincount(colours), strict=False) if used)
    drawn = [_histogram(scores, colours, limits, metric, note)]
    if (sized := rows > 0).any() and rows[sized].min() < rows[sized].max():
        scores, rows, colours = scores[sized], rows[sized], colours[sized]
        drawn.append(_scatter(scores, rows, colours, limits, metric))
    part = f", for {count:,} of {total:,} groups" if count < total else ""
    yield from (chart._replace(title=chart.title + part, legend=legend + chart.legend) for chart in drawn)


def _limits(scores: np.ndarray) -> tuple[float, float]:
    """A range that shows the bulk of the scores, so that one r2 of -10,000 does not flatten the rest."""
    least, first, third, most = np.quantile(
        scores.clip(-1e150, 1e150), [0, 0.25, 0.75, 1], overwrite_input=True
    )
    reach = 3 * (third - first) or np.inf
    low, high = max(least, first - reach), min(most, third + reach)
    margin = size * 1e-3 if (size := max(abs(low), abs(high))) > 1e-150 else 1
    return (low - margin, high + margin) if high - low < margin else (low, high)


def _pixels(values: np.ndarray, limits: tuple[float, float], edges: tuple[int, int]) -> np.ndarray:
    """Outliers land on the edge. In pieces, so that millions of values need no second float64 array."""
    pieces = np.array_split(values, len(values) // 65536 + 1)
    return np.concatenate([np.interp(piece, limits, edges).astype(np.float32) for piece in pieces])


def round_axis(
    label: str, limits: tuple[float, float], edges: tuple[int, int], least_step: float = 0
) -> Axis:
    """An axis with about five ticks, at round numbers."""
    rough = (limits[1] - limits[0]) / 5
    steps = 10 ** np.floor(np.log10(rough)) * np.array([1, 2, 5, 10])
    step = max(steps[steps >= rough][0], least_step)
    ticks = np.arange(np.ceil(limits[0] / step), np.floor(limits[1] / step) + 1) * step + 0.0  # not -0.0
    return Axis(label, ticks, np.interp(ticks, limits, edges))


def _histogram(
    scores: np.ndarray, colours: np.ndarray, limits: tuple[float, float], metric: str, note: str
) -> Chart:
    x = _pixels(scores, limits, (LEFT, RIGHT))
    bar = ((x - LEFT) * (BARS / (RIGHT - LEFT))).astype(np.int16).clip(max=BARS - 1)
    parts = np.bincount(bar * len(COLOURS) + colours, minlength=BARS * len(COLOURS)).reshape(BARS, -1).T
    totals, edges, paths = parts.sum(axis=0), np.linspace(LEFT, RIGHT, BARS + 1), []
    # Each colour's bar rises from the axis, and the shorter ones are drawn over it.
    for status, counts, drawn in reversed(list(zip(COLOURS, parts.cumsum(axis=0), parts > 0, strict=True))):
        tops = np.interp(counts, (0, totals.max()), (BOTTOM, TOP)).clip(max=BOTTOM - 1)
        bars = (
            f"M{edges[i]:.1f} {BOTTOM}V{tops[i]:.1f}H{edges[i + 1] - 1:.1f}V{BOTTOM}z"
            for i in np.flatnonzero(drawn)
        )
        paths.append((f"bar {status}", 1.0, "".join(bars)))
    y_axis = round_axis("groups", (0, totals.max()), (BOTTOM, TOP), least_step=1)
    return Chart(f"Distribution of {metric}", note, round_axis(metric, limits, (LEFT, RIGHT)), y_axis, paths)


def _scatter(
    scores: np.ndarray, rows: np.ndarray, colours: np.ndarray, limits: tuple[float, float], metric: str
) -> Chart:
    low, high = np.log10(float(rows.min())) - 0.05, np.log10(float(rows.max())) + 0.05
    x, y = _pixels(np.log10(rows), (low, high), (LEFT, RIGHT)), _pixels(scores, limits, (BOTTOM, TOP))
    cells = np.rint(x / DOT).astype(np.int16) * BOTTOM + np.rint(y / DOT).astype(np.int16)
    paths = []
    for code, status in enumerate(COLOURS):
        counts = np.bincount(cells[colours == code])
        shades = np.ceil(3 * np.log1p(counts) / np.log1p(counts.max(initial=1)) - 1e-9)
        for shade in (1, 2, 3):
            dots = (
                f"M{cell // BOTTOM * DOT} {cell % BOTTOM * DOT}h0" for cell in np.flatnonzero(shades == shade)
            )
            paths.append((f"dots {status}", 0.15 + shade / 4, "".join(dots)))
    # The median line has a point for each twelfth of the axis that holds five groups or more.
    band = ((x - LEFT) * 12 / (RIGHT - LEFT)).astype(np.int8)
    bands = (band == i for i in np.flatnonzero(np.bincount(band) >= 5))
    points = "L".join(f"{x[among].mean():.0f} {np.median(y[among]):.0f}" for among in bands)
    paths.append(("median", 1.0, points and f"M{points}"))

    ticks = np.outer(10.0 ** np.arange(13), [1, 2, 5] if high - low < 3 else [1]).ravel()
    if len(ticks := ticks[(ticks >= 10**low) & (ticks <= 10**high)]) < 2:
        ticks = np.unique([rows.min(), rows.max()])
    x_axis = Axis(
        "rows in the group (log scale)", ticks, np.interp(np.log10(ticks), (low, high), (LEFT, RIGHT))
    )
    y_axis, legend = round_axis(metric, limits, (BOTTOM, TOP)), (("line", "median"),) * ("L" in points)
    return Chart(
        f"{metric} against group size", "Darker dots hold more groups.", x_axis, y_axis, paths, legend
    )
