"""The report's two charts, as SVG whose size does not depend on the number of groups."""

from dataclasses import dataclass
from html import escape

import numpy as np

from mlflow_spark_groups.report.groups import number

WIDTH, HEIGHT = 460, 200
LEFT, RIGHT, TOP, BOTTOM = 56, 444, 10, 162
BARS = 36
DOT = 4  # groups that fall within one dot are drawn once, darker


@dataclass(frozen=True)
class Axis:
    """Maps values between ``low`` and ``high`` to pixels. Values beyond them land on the edge."""

    low: float
    high: float
    start: int
    end: int

    def share(self, values: np.ndarray) -> np.ndarray:
        return (np.clip(values, self.low, self.high) - self.low) / (self.high - self.low)

    def pixel(self, values: np.ndarray) -> np.ndarray:
        return self.start + self.share(values) * (self.end - self.start)

    def bucket(self, values: np.ndarray, count: int) -> np.ndarray:
        return np.minimum((self.share(values) * count).astype(np.intp), count - 1)

    def ticks(self, least_step: float = 0) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 5
        steps = 10 ** np.floor(np.log10(rough)) * np.array([1, 2, 5, 10])
        step = max(steps[steps >= rough][0], least_step)
        values = np.arange(np.ceil(self.low / step), np.floor(self.high / step) + 1) * step + 0.0
        return list(zip(self.pixel(values), map(number, values), strict=True))


def span(scores: np.ndarray) -> tuple[float, float]:
    """A range that shows the bulk of finite scores: one r2 of -10,000 must not flatten the rest."""
    least, first, third, most = np.quantile(np.clip(scores, -1e150, 1e150), [0, 0.25, 0.75, 1])
    reach = 3 * (third - first) or np.inf
    low, high = max(least, first - reach), min(most, third + reach)
    margin = max(abs(low), abs(high)) * 1e-3 or 1
    return (low - margin, high + margin) if high - low < margin else (low, high)


def histogram(scores: np.ndarray, rejected: np.ndarray, limits: tuple[float, float], metric: str) -> str:
    """How many groups have each score, the rejected stacked on the rest."""
    x = Axis(*limits, LEFT, RIGHT)
    bar = x.bucket(scores, BARS)
    totals = np.bincount(bar, minlength=BARS)
    kept = np.bincount(bar[~rejected], minlength=BARS)
    y = Axis(0, totals.max(), BOTTOM, TOP)
    width = (RIGHT - LEFT) / BARS
    marks = ""
    for status, counts in (("rejected", totals), ("ok", kept)):
        tops = y.pixel(counts)
        path = "".join(
            f"M{LEFT + i * width:.1f} {BOTTOM}V{min(tops[i], BOTTOM - 1):.1f}h{width - 1:.1f}V{BOTTOM}z"
            for i in np.flatnonzero(counts if status == "ok" else totals - kept)
        )
        marks += f'<path class="bar {status}" d="{path}"/>'
    return _frame(marks, x.ticks(), y.ticks(least_step=1), metric, "groups")


def against_size(
    scores: np.ndarray, rows: np.ndarray, rejected: np.ndarray, limits: tuple[float, float], metric: str
) -> str:
    """Each group's score against its number of rows, with the median score at each size."""
    size = np.log10(rows)
    x = Axis(size.min() - 0.05, size.max() + 0.05, LEFT, RIGHT)
    y = Axis(*limits, BOTTOM, TOP)
    across, up = (RIGHT - LEFT) // DOT, (BOTTOM - TOP) // DOT
    cell = x.bucket(size, across) * up + y.bucket(scores, up)
    marks = ""
    for status, among in (("ok", ~rejected), ("rejected", rejected)):
        counts = np.bincount(cell[among])
        shades = np.ceil(3 * np.log1p(counts) / np.log1p(counts.max(initial=1)) - 1e-9)
        for shade in (1, 2, 3):
            column, row = np.divmod(np.flatnonzero(shades == shade), up)
            dots = zip(LEFT + column * DOT + DOT // 2, BOTTOM - row * DOT - DOT // 2, strict=True)
            path = "".join(f"M{left} {top}h0" for left, top in dots)
            marks += f'<path class="dots {status}" opacity="{0.15 + shade / 4}" d="{path}"/>'

    band = x.bucket(size, 12)
    bands = [band == i for i in np.flatnonzero(np.bincount(band) >= 5)]
    points = (f"{x.pixel(size[b].mean()):.0f},{y.pixel(np.median(scores[b])):.0f}" for b in bands)
    marks += f'<polyline class="median" points="{" ".join(points)}"/>'
    return _frame(marks, _size_ticks(x, rows), y.ticks(), "rows in the group (log scale)", metric)


def _size_ticks(x: Axis, rows: np.ndarray) -> list[tuple[float, str]]:
    sizes = np.outer(10.0 ** np.arange(13), [1, 2, 5] if x.high - x.low < 3 else [1]).ravel()
    sizes = sizes[(np.log10(sizes) >= x.low) & (np.log10(sizes) <= x.high)]
    if len(sizes) < 2:
        sizes = np.unique([rows.min(), rows.max()])
    return list(zip(x.pixel(np.log10(sizes)), map(number, sizes), strict=True))


def _frame(
    marks: str, across: list[tuple[float, str]], up: list[tuple[float, str]], x_name: str, y_name: str
) -> str:
    x_name, y_name = escape(x_name), escape(y_name)
    grid = "".join(f"M{LEFT} {y:.0f}H{RIGHT}" for y, _ in up)
    grid += "".join(f"M{x:.0f} {BOTTOM}v4" for x, _ in across)
    labels = "".join(f'<text x="{x:.0f}" y="{BOTTOM + 16}">{text}</text>' for x, text in across)
    labels += "".join(f'<text class="end" x="{LEFT - 6}" y="{y + 4:.0f}">{text}</text>' for y, text in up)
    return (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{y_name} by {x_name}">'
        f'<path class="grid" d="{grid}M{LEFT} {BOTTOM}H{RIGHT}"/>{marks}{labels}'
        f'<text x="{(LEFT + RIGHT) // 2}" y="{HEIGHT - 4}">{x_name}</text>'
        f'<text transform="translate(11 {(TOP + BOTTOM) // 2}) rotate(-90)">{y_name}</text></svg>'
    )
