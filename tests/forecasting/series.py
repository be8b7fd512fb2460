"""Made-up series, and a short way to train on them."""

import numpy as np
import pandas as pd

import mlflow_spark_groups as sg

ROLES = {"group_by": "city", "target": "sales", "order_by": "month", "progress": False}
LENGTHS = {"Oslo": 48, "Bergen": 40, "Lyon": 37}


def series(city, times, seed=0):
    rng, steps = np.random.default_rng(seed), np.arange(len(times))
    price = rng.uniform(1, 2, len(times))
    values = (
        100 * (seed + 1) + steps + 15 * np.sin(steps * np.pi / 6) - 5 * price + rng.normal(0, 2, len(times))
    )
    return pd.DataFrame({"city": city, "month": times, "price": price, "sales": values})


def monthly(lengths=None, freq="MS"):
    """Series that start together and end at different times, in shuffled rows."""
    parts = [
        series(city, pd.date_range("2020-01-01", periods=length, freq=freq), seed)
        for seed, (city, length) in enumerate((lengths or LENGTHS).items())
    ]
    return pd.concat(parts).sample(frac=1, random_state=0).reset_index(drop=True)


def of(rows, city):
    return rows[rows["city"] == city].sort_values("month").reset_index(drop=True)


def for_statsforecast(rows):
    return rows.rename(columns={"city": "unique_id", "month": "ds", "sales": "y"}).drop(columns="price")


def train(rows, estimator, **options):
    return sg.load_model(sg.train(rows, estimator, **ROLES | options).model_uri)
