"""Threads inside real Spark tasks, which have one core each."""

import json
import os
import sys
import uuid

import mlflow
import pytest
from pyspark.sql import functions as F

import mlflow_spark_groups as sg
from mlflow_spark_groups.engines.spark.threads import task_threads

pytestmark = [pytest.mark.core, pytest.mark.skipif(os.cpu_count() < 2, reason="one core needs no limit")]


@pytest.fixture
def in_task(spark, monkeypatch):
    """Gives the result of a function that ran in a new worker, with some more environment variables."""

    def run(function, **variables):
        def task(batches):
            import pyarrow as pa

            list(batches)
            yield pa.record_batch({"result": [json.dumps(function())]})

        # Spark reuses a worker only for the same environment.
        for name, value in {"TEST_WORKER": uuid.uuid4().hex, **variables}.items():
            monkeypatch.setitem(spark.sparkContext.environment, name, value)
        return json.loads(spark.range(1, numPartitions=1).mapInArrow(task, "result string").first().result)

    return run


@pytest.mark.parametrize("imported_before", [False, True])
def test_boosters_start_no_threads_and_keep_their_parameters(in_task, imported_before):
    def fit():
        import numpy as np
        import psutil

        x = np.random.default_rng(0).normal(size=(3000, 4))

        def threads_started(model):
            before = psutil.Process().num_threads()
            model.fit(x, x[:, 0]).predict(x)
            return psutil.Process().num_threads() - before

        if imported_before:
            import lightgbm
            import xgboost
        with task_threads():
            assert ("lightgbm" in sys.modules) == imported_before
            import lightgbm
            import xgboost

            kinds = (lightgbm.LGBMRegressor, xgboost.XGBRegressor)
            models = [kind(n_estimators=2, n_jobs=n_jobs) for kind in kinds for n_jobs in (None, -1, 4)]
            held = [threads_started(model) for model in models]
        return held, [model.n_jobs for model in models], threads_started(models[2])

    held, n_jobs, afterwards = in_task(fit)
    assert held == [0] * 6
    assert n_jobs == [None, -1, 4] * 2
    assert afterwards > 0


def test_blas_and_joblib_are_held_and_then_released(in_task):
    def limits():
        import joblib
        import numpy  # noqa: F401
        from threadpoolctl import threadpool_info

        def read():
            return [joblib.effective_n_jobs(-1), max(pool["num_threads"] for pool in threadpool_info())]

        before, environment = read(), dict(os.environ)
        with task_threads():
            import scipy.linalg  # noqa: F401  # it brings a second BLAS

            held = read()
        return before, held, read(), dict(os.environ) == environment

    before, held, after, same_environment = in_task(limits, OPENBLAS_NUM_THREADS="2")
    assert held == [1, 1]
    assert after == before and min(before) > 1
    assert same_environment


def test_nothing_changes_outside_a_task():
    environment, finders = dict(os.environ), list(sys.meta_path)
    with task_threads():
        assert (dict(os.environ), sys.meta_path) == (environment, finders)


def test_training_and_scoring_run_on_the_tasks_cores(spark, experiment):
    def fit(rows):
        import joblib

        return joblib.effective_n_jobs(-1)

    def predict(cores_in_fit, rows):
        import joblib

        return [10.0 * cores_in_fit + joblib.effective_n_jobs(-1)] * len(rows)

    df = spark.createDataFrame([(key, 1.0, 2.0) for key in (1, 1, 2, 2)], "store int, x double, y double")
    uri = sg.train(df, fit, group_by="store", target="y", predict=predict).model_uri
    by_udf = df.withColumn("prediction", mlflow.pyfunc.spark_udf(spark, uri)(F.struct("store", "x")))
    for scored in (sg.load_model(uri).transform(df), by_udf):
        assert [row.prediction for row in scored.collect()] == [11.0] * 4
