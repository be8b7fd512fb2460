"""The product's side of the jobs that several sections time, and its races against the tuned peer."""

from functools import partial
from urllib.parse import urlsplit

import mlflow

import mlflow_spark_groups as sg
from benchmarks import data, peers
from benchmarks.harness import TASKS, agree, row

FEATURES = data.names()
CHECKED_ROWS = 200


def train(df, estimator, **options):
    defaults = {"group_by": "k", "target": "y", "features": FEATURES, "progress": False}
    return sg.train(df, estimator, **defaults | options)


def transform(uri, df):
    return data.checksum(sg.load_model(uri).transform(df))


def pack(bench, models, **options):
    """Save models that were fitted on arrays."""
    example = data.frame(1, 2).drop(columns="y")
    sg.save_model(
        models, path := bench.path("pack"), group_by="k", features=FEATURES, input_example=example, **options
    )
    return str(path)


def folder_of(info):
    return urlsplit(mlflow.get_logged_model(info.model_id).artifact_location).path


def against_tuned(
    bench,
    job,
    shape,
    df,
    estimator,
    goal,
    features=FEATURES,
    *,
    keys=("k",),
    order_by=("t",),
    target="y",
    peer_estimator=None,
    tolerance=1e-9,
    **options,
):
    """The row for training on Spark. Both sides order their rows by ``order_by``, so that their models agree."""
    peer_estimator = estimator if peer_estimator is None else peer_estimator

    def ours(rows):
        return train(
            rows, estimator, features=features, group_by=keys, order_by=order_by, target=target, **options
        )

    def tuned(rows):
        return peers.tuned_train(rows, peer_estimator, features, bench.path("tuned"), keys, order_by, target)

    sample = df.limit(CHECKED_ROWS).toPandas()
    few = df.where(df[keys[-1]].isin(sample[keys[-1]].unique()[: 2 * TASKS].tolist()))
    few = few.limit(4000)  # enough to make the workers import what a fit needs
    times = bench.race(
        {"ours": partial(ours, df), "tuned": partial(tuned, df)}, [partial(ours, few), partial(tuned, few)]
    )
    models = peers.TunedModels(times["tuned"].result)
    model, groups = sg.load_model(times["ours"].result.model_uri), list(sample.groupby(list(keys)))[:20]
    agree(
        [value for _, rows in groups for value in model.predict(rows)],
        [value for key, rows in groups for value in models[key].predict(rows[features].to_numpy())],
        tolerance,
    )
    return row(job, "tuned", times["ours"], times["tuned"], goal, shape)


def score_against_tuned(bench, df, uri, files, method="predict", **others):
    """Timings of `transform` as "ours", of the tuned peer with its models in memory, and of other jobs."""
    jobs = {"ours": partial(transform, uri, df)} | others
    jobs["tuned"] = lambda: data.checksum(peers.tuned_score(df, FEATURES, files, method=method))
    warm_ups = [partial(peers.warm_workers, bench.spark, files), jobs["ours"], *others.values()]
    times = bench.race(jobs, warm_ups)
    agree(times["ours"].result, times["tuned"].result)
    return times
