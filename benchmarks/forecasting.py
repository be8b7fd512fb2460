"""Forecasters, against statsforecast's own ways to fit and to forecast many series."""

from importlib.util import find_spec

import numpy as np
import pandas as pd

import mlflow_spark_groups as sg
from benchmarks.harness import CORES, TASKS, agree, row

MONTHS, HORIZON = 48, 12
ORDER = ["unique_id", "ds"]


def monthly(count):
    rng, months = np.random.default_rng(0), pd.date_range("2020-01-01", periods=MONTHS, freq="MS")
    level, slope, swing = rng.uniform([50, -0.2, 0], [500, 2, 20], (count, 3)).T[..., None]
    steps = np.arange(MONTHS)
    values = level + slope * steps + swing * np.sin(steps * np.pi / 6) + rng.normal(0, 4, (count, MONTHS))
    keys = np.repeat([f"series-{i}" for i in range(count)], MONTHS)
    return pd.DataFrame({"unique_id": keys, "ds": np.tile(months, count), "y": values.ravel()})


def run(bench):
    if not find_spec("statsforecast"):
        print("Skipped: statsforecast is not installed. It needs pandas 2, as in .venv-oldest.")
        return
    from statsforecast import StatsForecast
    from statsforecast.models import AutoETS

    def train(rows):
        return sg.train(
            rows, AutoETS(12), group_by="unique_id", target="y", order_by="ds", n_jobs=CORES, progress=False
        )

    def fit(rows):
        return StatsForecast([AutoETS(12)], freq="MS", n_jobs=CORES).fit(rows)

    def on_spark(rows):
        return bench.spark.createDataFrame(rows).repartition(TASKS, "unique_id").cache()

    def refit_and_forecast(df):
        return StatsForecast([AutoETS(12)], freq="MS").forecast(df=df, h=HORIZON).toPandas()

    def forecast(info):  # a new copy, so that no worker has its models in memory
        return sg.load_model(info.model_uri).forecast(HORIZON, spark=bench.spark).toPandas()

    count = bench.size(2000, 8)
    rows, shape = monthly(count), f"{count:,} series of {MONTHS} months"
    few = rows[: 4 * TASKS * MONTHS]
    times = bench.race(
        {"ours": lambda: train(rows), "theirs": lambda: fit(rows)}, [lambda: train(few), lambda: fit(few)]
    )
    info, expected = (
        times["ours"].result,
        times["theirs"].result.predict(HORIZON).sort_values(ORDER)["AutoETS"],
    )
    agree(sg.load_model(info.model_uri).forecast(HORIZON).sort_values(ORDER)["prediction"], expected)
    yield row("Train `AutoETS`", "statsforecast's `fit`", times["ours"], times["theirs"], 0.95, shape)

    (df := on_spark(rows)).count()
    copies = iter([sg.log_model(sg.load_model(info.model_uri)) for _ in range(bench.size(3, 1))])
    times = bench.race(
        {"ours": lambda: forecast(next(copies)), "theirs": lambda: refit_and_forecast(df)},
        [lambda: forecast(train(few)), lambda: refit_and_forecast(on_spark(few))],
    )
    agree(times["ours"].result.sort_values(ORDER)["prediction"], expected)
    agree(times["theirs"].result.sort_values(ORDER)["AutoETS"], expected, 1e-6)
    job = f"`forecast` {HORIZON} months on Spark"
    yield row(job, "statsforecast on Spark, which refits", times["ours"], times["theirs"], 10, shape)
