"""Training on Spark with each library's default parameters, and on pandas with ``n_jobs``."""

import time

import numpy as np
from lightgbm import LGBMRegressor
from pyspark.sql import functions as F
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    AdaBoostRegressor,
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestRegressor,
)
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits
from xgboost import XGBRegressor

import mlflow_spark_groups as sg
from benchmarks import data, peers
from benchmarks.harness import CORES, agree, attempt, once, row
from benchmarks.product import against_tuned, train

FEATURES = data.names(11)
ROWS, PEER_SECONDS = 150, 10


def _groups_for(estimator, sample, features, seconds):
    """As many groups as take that long to fit on one core."""
    X, y, times = sample[features].to_numpy(), sample.y.to_numpy(), []
    with threadpool_limits(1):
        for _ in range(5):
            start = time.process_time()
            clone(estimator).fit(X, y)
            times.append(time.process_time() - start)
    return int(float(f"{1.05 * seconds / min(times):.2g}"))  # two digits, without falling short


def _case(bench, name, estimator, goal, prepare=lambda df: df, features=FEATURES, **options):
    def rows(groups):
        return prepare(data.uneven(bench.spark, groups, groups * ROWS, len(FEATURES)))

    groups = 4
    if not bench.quick:
        peer = options.get("peer_estimator", estimator)
        groups = _groups_for(peer, rows(1).toPandas(), features, PEER_SECONDS * CORES)
    df, shape = data.held(rows(groups)), data.shape(groups, "30 to 270", len(features), "text")
    yield against_tuned(bench, name, shape, df, estimator, goal, features, **options)
    df.unpersist()


def _one_hot(column):
    encoder = OneHotEncoder(handle_unknown="ignore")
    return make_pipeline(make_column_transformer((encoder, [column]), remainder="passthrough"), Ridge())


def _with_weekday(df):
    return df.withColumn("day", F.concat(F.lit("day "), F.pmod(F.xxhash64("t"), F.lit(7))))


def _processes(bench):
    estimator, features = AdaBoostRegressor(random_state=0), data.names()  # one thread, and no fast path
    groups = 4 if bench.quick else _groups_for(estimator, data.frame(1, ROWS), features, PEER_SECONDS)
    df = data.frame(groups, groups * ROWS)
    sample, job = df[df.k < 4], "`AdaBoostRegressor` on pandas, `n_jobs=2`"
    models = peers.DictOfModels(peers.fit_each(sample, estimator, features), features)
    alone = bench.race({"": lambda: train(df, estimator)}, [lambda: train(sample, estimator)])[""]
    for when in ("starting its processes", "again")[: bench.size(2, 1)]:
        shared = once(lambda: train(df, estimator, n_jobs=2))
        agree(sg.load_model(shared.result.model_uri).predict(sample), np.ravel(models.predict(None, sample)))
        yield row(f"{job}: {when}", "ours, `n_jobs=1`", shared, alone, 1.7, data.shape(groups, ROWS))


def run(bench):
    lightgbm = LGBMRegressor(random_state=0, verbose=-1)
    search = GridSearchCV(Ridge(), {"alpha": [0.1, 1, 10]}, cv=3)
    unordered = {"order_by": ()}  # for models that do not depend on the order of their rows
    one_hot = {"prepare": _with_weekday, "features": [*FEATURES[:10], "day"], "peer_estimator": _one_hot(10)}
    cases = {
        "`LGBMRegressor`": (lightgbm, 1.1, {"peer_estimator": clone(lightgbm).set_params(n_jobs=1)}),
        "`XGBRegressor`": (XGBRegressor(random_state=0), 1, {"tolerance": 1e-5}),
        "`HistGradientBoostingRegressor`": (HistGradientBoostingRegressor(random_state=0), 0.95, {}),
        "`GradientBoostingRegressor`": (GradientBoostingRegressor(random_state=0), 1.7, {}),
        "`RandomForestRegressor`": (RandomForestRegressor(random_state=0), 2, {}),
        "Scaler, `LogisticRegression`": (
            make_pipeline(StandardScaler(), LogisticRegression()),
            2.5,
            unordered | {"prepare": data.labelled},
        ),
        "Scaler, `ElasticNet`": (make_pipeline(StandardScaler(), ElasticNet()), 3, unordered),
        "`GridSearchCV(Ridge)`, 3 values by 3 folds": (search, 5, {}),
        "Scaler, `Ridge`": (data.linear(), 6, unordered),
        "One-hot `ColumnTransformer`, `Ridge`": (_one_hot("day"), 3, unordered | one_hot),
        "`IsolationForest`": (IsolationForest(random_state=0), 3, {"target": None}),
    }
    for name, (estimator, goal, options) in cases.items():
        yield from attempt(name, _case, bench, name, estimator, goal, **options)
    yield from attempt("n_jobs", _processes, bench)
