"""What the drivers run. No executor can import this module, so it also plays the user's own code."""

import os
import signal
import subprocess
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import mlflow
import numpy as np
import pandas as pd
from pyspark.sql import functions as F
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge

import mlflow_spark_groups as sg
from mlflow_spark_groups.storage.store import Store

FEATURES, GROUPS = ["price", "promo"], 24


class Homely(Ridge):
    """Writes under HOME, itself and from a child process, and notes where it ran."""

    def fit(self, X, y):
        import mlflow_spark_groups

        Path("~/.from-python").expanduser().touch()
        subprocess.run(["sh", "-c", "touch ~/.from-a-child"], check=True)
        self.place_ = {"home": os.environ["HOME"], "user": os.getuid(), "code": mlflow_spark_groups.__file__}
        return super().fit(X, y)

    def predict(self, X):
        return super().predict(X) + 1


class Slow(Ridge):
    """Notes each fit in ``folder``. Once nine tenths have begun, fits wait while it holds the file ``wait``."""

    def __init__(self, folder=None):
        super().__init__()
        self.folder = folder

    def fit(self, X, y):
        is_late = len(list(Path(self.folder).glob("fit-*"))) >= 0.9 * GROUPS
        Path(self.folder, f"fit-{uuid.uuid4()}").touch()
        time.sleep(0.7)
        while is_late and Path(self.folder, "wait").exists():
            time.sleep(0.1)
        return super().fit(X, y)


class Deadly(Ridge):
    """Kills its process on the group that holds the largest target."""

    def fit(self, X, y):
        if y.max() == sales().sales.max():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().fit(X, y)


def forest():
    return RandomForestRegressor(n_estimators=3, max_depth=4, random_state=0)


def sales(seed=0):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(random.normal(size=(40 * GROUPS, 2)), columns=FEATURES)
    rows["row"], rows["store"] = rows.index, rows.index % GROUPS
    return rows.assign(sales=rows.store * rows.price + rows.promo + random.normal(size=len(rows)))


def expected(estimator, rows):
    """What the estimator itself predicts, group by group."""
    answers = np.empty(len(rows))
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, HOME=home):
        for _, group in rows.groupby("store"):
            answers[group.row] = clone(estimator).fit(group[FEATURES], group.sales).predict(group[FEATURES])
    return answers


def train(spark, experiment, estimator=None, seed=0, **options):
    mlflow.set_tracking_uri(os.environ["MLFLOW_TRACKING_URI"])
    with mlflow.start_run(experiment_id=experiment):
        df = spark.createDataFrame(sales(seed))
        estimator = forest() if estimator is None else estimator
        options |= {"group_by": "store", "target": "sales", "order_by": "row", "progress": False}
        return sg.train(df, estimator, registered_model_name=f"sales-{experiment}", **options).model_uri


def main_job(spark, experiment, estimator=None, through_udf=True, **options):
    """Train, score in each way, and compare. Gives the model's URI, and whether shards came through here."""
    with mock.patch.object(Store, "put", autospec=True, side_effect=Store.put) as put:
        uri = train(spark, experiment, estimator, **options)
    relayed = any(
        call.args[1].startswith("shards/") and call.args[1].endswith(".parquet")
        for call in put.call_args_list
    )
    rows = sales()
    truth = expected(forest() if estimator is None else estimator, rows)
    df = spark.createDataFrame(rows)
    scored = [sg.load_model(uri).transform(df)]
    if through_udf:
        score = mlflow.pyfunc.spark_udf(spark, uri)
        scored.append(df.withColumn("prediction", score(F.struct("store", *FEATURES))))
    for each in scored:
        np.testing.assert_allclose(
            [row.prediction for row in sorted(each.select("row", "prediction").collect())], truth, atol=1e-9
        )
    np.testing.assert_allclose(sg.evaluate(uri, df).overall["mae"], abs(truth - rows.sales).mean())
    assert sg.verify(uri).ok
    return uri, relayed


def check(spark, uri, seed=0):
    """Compare a pack of forests with the estimator's own answers. Gives its stray files."""
    rows = sales(seed)
    np.testing.assert_allclose(sg.load_model(uri).predict(rows), expected(forest(), rows), atol=1e-9)
    found = sg.verify(uri)
    assert found.ok
    return found.strays


def train_twice_at_once(spark, experiment):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda seed: train(spark, experiment, seed=seed), [1, 2]))


def place_of(spark, uri):
    return sg.load_model(uri)[0].place_


def log_from_a_udf(spark, run, tracking_uri, variables):
    """As people do without this package: a file per group, logged by the executor that made it."""

    def log(rows):
        with mock.patch.dict(os.environ, variables):
            client = mlflow.MlflowClient(tracking_uri)
            client.log_text(run, str(len(rows)), f"rows/{rows.store.iloc[0]}.txt")
            return pd.DataFrame({"home_is_writable": [os.access(os.environ["HOME"], os.W_OK)]})

    logged = spark.createDataFrame(sales()).groupBy("store").applyInPandas(log, "home_is_writable boolean")
    return {row.home_is_writable for row in logged.collect()}


def files_in(spark, folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def score_a_network(spark, experiment):
    """The largest differences from the local module of `transform` and of `spark_udf`."""
    import torch

    from tests.torch.networks import dense

    network, rows = dense(2, 16, 3), sales()
    mlflow.set_tracking_uri(os.environ["MLFLOW_TRACKING_URI"])
    with mlflow.start_run(experiment_id=experiment):
        uri = sg.log_model(network, features=FEATURES).model_uri
    truth = network.eval()(torch.tensor(rows[FEATURES].to_numpy(np.float32))).detach().numpy()
    df, score = spark.createDataFrame(rows), mlflow.pyfunc.spark_udf(spark, uri)
    both = (sg.load_model(uri).transform(df), df.withColumn("prediction", score(F.struct(*FEATURES))))
    answers = [
        [row.prediction for row in sorted(each.select("row", "prediction").collect())] for each in both
    ]
    return np.abs(answers - truth).max(axis=(1, 2))
