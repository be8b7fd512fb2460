"""Training, and the bytes that it stores."""

from functools import partial

import mlflow
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.svm import SVR

import mlflow_spark_groups as sg
from benchmarks import data, peers
from benchmarks.harness import Row, agree, folder_size, once, row

FEATURES = data.names()


def train(df, estimator, **options):
    return sg.train(
        df, estimator, **{"group_by": "k", "target": "y", "features": FEATURES, "progress": False} | options
    )


def against_tuned(
    bench, job, df, estimator, target, features=FEATURES, keys=("k",), order_by=(), tolerance=1e-9, **options
):
    """A row, and the pack. ``order_by`` is for estimators whose model depends on the order of rows."""
    times = bench.race(
        {
            "ours": lambda: train(
                df, estimator, features=features, group_by=keys, order_by=order_by, **options
            ),
            "tuned": lambda: peers.tuned_train(df, estimator, features, bench.path("tuned"), keys, order_by),
        }
    )
    info, sample = times["ours"].result, df.sample(0.02, seed=0)
    theirs = data.checksum(peers.tuned_score(sample, features, times["tuned"].result, keys))
    agree(data.checksum(sg.load_model(info.model_uri).transform(sample)), theirs, tolerance)
    return row(job, "tuned", times["ours"], times["tuned"], target), times


def _stored(info):
    return folder_size(mlflow.get_logged_model(info.model_id).artifact_location)[1]


def run(bench):
    groups = bench.size(2000, 40)
    df = data.rows(bench.spark, groups, groups * 200)
    for estimator in (data.forest(), data.linear()):  # starts the workers
        train(df.where("k < 100"), estimator)
        peers.tuned_train(df.where("k < 100"), estimator, FEATURES, bench.path("tuned"))

    result, times = against_tuned(bench, f"Train {groups:,} forests", df, data.forest(), 2, order_by=["t"])
    yield result
    for name, value in (("checkpoint", bench.path("checkpoint")), ("timeout", 600)):
        guarded = once(partial(train, df, data.forest(), order_by=["t"], **{name: value}))
        yield row(f"{result.job}, with {name}", "ours without", guarded, times["ours"])
    recipe = once(
        lambda: peers.recipe_train(df.drop("t"), data.forest(), FEATURES, bench.folder / "recipe-forests")
    )
    yield row(result.job, "recipe", times["ours"], recipe)
    theirs, info = folder_size(bench.folder / "recipe-forests")[1], times["ours"].result
    yield Row(f"Bytes of {groups:,} forests", "recipe", _stored(info), theirs, 1.2, "B")
    slim = sg.log_model(sg.load_model(info.model_uri), scoring_only=True)
    yield Row(f"Bytes of {groups:,} forests, scoring only", "recipe", _stored(slim), theirs, 4, "B")
    peers.recipe_train(df.drop("t"), data.linear(), FEATURES, bench.folder / "recipe-linear")
    theirs = folder_size(bench.folder / "recipe-linear")[1]
    yield Row(f"Bytes of {groups:,} linear", "recipe", _stored(train(df, data.linear())), theirs, 2, "B")

    boosting = GradientBoostingRegressor(n_estimators=10, random_state=0)
    yield against_tuned(
        bench, f"Train {groups:,} boosted, no fast path", df, boosting, 1 / 1.15, order_by=["t"]
    )[0]
    for measured in (True, False):
        job = f"Train {groups:,} SVR, no fast path{'' if measured else ', train_metrics=False'}"
        yield against_tuned(bench, job, df, SVR(), 1 / 1.15, order_by=["t"], train_metrics=measured)[0]

    groups *= 10
    df = data.rows(bench.spark, groups, groups * 200)
    yield against_tuned(bench, f"Train {groups:,} linear", df, data.linear(), 4)[0]
