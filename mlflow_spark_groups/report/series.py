"""Charts of history, backtest and forecast, for the largest and the worst series of a pack of forecasters."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from mlflow_spark_groups.frameworks.forecaster.stored import Forecaster
from mlflow_spark_groups.report.charts import BOTTOM, LEFT, RIGHT, TOP, Axis, Chart, round_axis
from mlflow_spark_groups.report.ranking import highest
from mlflow_spark_groups.report.summary import Groups, losses
from mlflow_spark_groups.report.text import number

EACH = 4  # of the largest series, and of the worst
MOST_PERIODS, MOST_AHEAD = 300, 60  # that one chart shows


def series_charts(
    groups: Groups, load: Callable[[int], Forecaster], interval: float | None
) -> Iterator[Chart]:
    """``load`` gives an entry's forecaster. It is asked only for those that this job fitted, never for a base's."""
    drawable, loss = groups.is_group & groups.status["ok"], losses(groups.headline, groups.score)
    drawable &= groups.where("origin", "fitted")
    worst = highest(loss, drawable & ~np.isnan(loss), min(EACH, drawable.sum() // 2))
    drawable[worst] = False
    for kind, rows in (("Worst", worst), ("Large", highest(groups.numbers("volume"), drawable, EACH))):
        for row, label in zip(rows.tolist(), groups.labels(rows), strict=False):
            model = load(groups.table["entry"][row].as_py())
            note = type(model.model).__name__
            if np.isfinite(groups.score[row]):
                note += f", with a {groups.headline} of {number(groups.score[row])}"
            yield _chart(f"{kind} series: {label}", f"{note}.", model, interval)


def _chart(title: str, note: str, model: Forecaster, interval: float | None) -> Chart:
    history = model.history
    positions, values = history.positions[-MOST_PERIODS:], history.values[-MOST_PERIODS:].astype(float)
    backtest, forecast = model.backtest[-MOST_PERIODS:], np.zeros((1, 0))
    steps = np.arange(1, min(len(positions) // 4 + 1, MOST_AHEAD, model.farthest) + 1)
    if history.regressors:
        note += " Its forecast needs regressors, and is not drawn."
    else:
        with suppress(Exception):  # the pack is worth more than a line of its report
            forecast = model.predict(steps, {}, interval)
    ahead = model.last + steps[: forecast.shape[1]]
    shown = np.concatenate([values, backtest, forecast.ravel()])
    low, high = np.nanmin(shown.clip(-1e150)), np.nanmax(shown.clip(max=1e150))
    margin = max((high - low) / 20, abs(high) * 1e-3) or 1
    across, up = (
        (positions[0], max(ahead.max(initial=model.last), positions[0] + 1)),
        (low - margin, high + margin),
    )

    def line(x: np.ndarray, y: np.ndarray) -> str:
        pixels = zip(np.interp(x, across, (LEFT, RIGHT)), np.interp(y, up, (BOTTOM, TOP)), strict=True)
        return "L".join(f"{left:.1f} {top:.1f}" for left, top in pixels)

    lines = {
        "history": line(positions, values),
        "backtest": line(positions[len(positions) - len(backtest) :], backtest),
        "forecast": line(ahead, forecast[0]),
    }
    paths = [(f"series {name}", 1.0, f"M{points}h0") for name, points in lines.items() if points]
    legend = tuple((name, name) for name, points in lines.items() if points)
    if len(forecast) > 1 and (known := np.isfinite(forecast).all(axis=0)).any():
        x, (_, lower, upper) = ahead[known], forecast[:, known]
        paths.insert(0, ("bar forecast", 0.2, f"M{line(x, lower)}L{line(x[::-1], upper[::-1])}z"))
    ticks = np.unique(np.interp([0.1, 0.5, 0.85], (0, 1), across).round().astype(np.int64))
    labels = np.array([history.describe(tick)[:16] for tick in ticks], object)
    x_axis = Axis(history.time.name, labels, np.interp(ticks, across, (LEFT, RIGHT)))
    return Chart(title, note, x_axis, round_axis("value", up, (BOTTOM, TOP)), paths, legend)
