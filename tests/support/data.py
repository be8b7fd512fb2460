"""Small grouped data, and the oracle: each group's estimator fitted and called by hand."""

import numpy as np
import pandas as pd
from sklearn.base import clone

import mlflow_spark_groups as sg

FEATURES = ["price", "promo"]


def sales(stores=6, rows=40, seed=0):
    random = np.random.default_rng(seed)
    count = stores * rows
    df = pd.DataFrame({"store": random.permutation(count) % stores, "price": random.normal(size=count)})
    df["promo"] = random.normal(size=count)
    return df.assign(sales=(1 + df.store % 7) * df.price + df.promo + 0.1 * random.normal(size=count))


def trained(df, estimator, **options):
    info = sg.train(df, estimator, **{"group_by": "store", "target": "sales", "progress": False} | options)
    return sg.load_model(info.model_uri)


def saved(models, path, **options):
    sg.save_model(models, path, **{"group_by": "store"} | options)
    return sg.load_model(path)


def fit_each(df, estimator, features=FEATURES):
    return {int(key): clone(estimator).fit(rows[features], rows.sales) for key, rows in df.groupby("store")}


def predict_each(models, df, features=FEATURES):
    parts = [pd.Series(models[key].predict(rows[features]), rows.index) for key, rows in df.groupby("store")]
    return pd.concat(parts).loc[df.index].to_numpy()


def assert_close(ours, theirs, tolerance=1e-9):
    theirs = np.asarray(theirs, float)
    scale = np.abs(np.nan_to_num(theirs)).max(initial=0)
    np.testing.assert_allclose(np.asarray(ours, float), theirs, rtol=0, atol=tolerance * scale)


def to_spark(spark, df, folder):
    """Through Parquet, which keeps pandas' nulls and types."""
    path = folder / f"frame-{len(list(folder.glob('frame-*')))}.parquet"
    df.to_parquet(path, index=False, coerce_timestamps="us")
    return spark.read.parquet(str(path))
