"""The bytes of a pack, and storing it on S3 when each request takes 20 ms."""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import boto3
import joblib
import mlflow
from botocore.config import Config

import mlflow_spark_groups as sg
from benchmarks import data, peers
from benchmarks.harness import Row, agree, attempt, folder_size, row
from benchmarks.product import FEATURES, folder_of, train
from tests.support.proxy import fault_proxy
from tests.support.servers import make_s3_bucket, s3_server

UPLOADS = 32


def _on_s3(bench, models, sample, shape):
    (folder := bench.path("s3")).mkdir()
    with (
        s3_server(folder) as server,
        fault_proxy(server, latency=0.02) as slow,
        patch.dict(os.environ, MLFLOW_S3_ENDPOINT_URL=slow.url),
        ThreadPoolExecutor(UPLOADS) as pool,
    ):
        bucket = make_s3_bucket(server)
        client = boto3.client("s3", endpoint_url=slow.url, config=Config(max_pool_connections=UPLOADS))
        experiment = mlflow.create_experiment("on S3", f"spark-s3://{bucket}/ours")

        def ours():
            with mlflow.start_run(experiment_id=experiment):
                return sg.log_model(models, group_by="k", features=FEATURES)

        def upload(key):
            joblib.dump(models[key], file := io.BytesIO(), compress=3)
            client.put_object(Bucket=bucket, Key=f"recipe/{key}.joblib", Body=file.getvalue())

        times = bench.race(
            {"ours": ours, "each": lambda: list(pool.map(upload, models))}, [ours, lambda: upload(0)]
        )
        theirs = joblib.load(
            io.BytesIO(client.get_object(Bucket=bucket, Key="recipe/1.joblib")["Body"].read())
        )
        agree(sg.load_model(times["ours"].result.model_uri).predict(sample), theirs.predict(sample[FEATURES]))
    job = "Store small forests on S3, 20 ms a request"
    yield row(job, f"joblib files, {UPLOADS} at once", times["ours"], times["each"], 10, shape)


def run(bench):
    groups = bench.size(2000, 10)
    df, shape = data.frame(groups, groups * 200), data.shape(groups, 200)

    def size(job, info, files, goal):
        ours, theirs = (folder_size(folder)[1] / 1000 for folder in (folder_of(info), files))
        return Row(job, "joblib files", ours, theirs, goal, "kB", shape)

    for name, estimator, goal in (
        ("scalers and `Ridge`", data.linear(), 2),
        ("small forests", data.forest(), 1.2),
    ):
        model = sg.load_model((info := train(df, estimator)).model_uri)
        files = peers.joblib_files(models := dict(model), bench.path("files"))
        yield size(f"Size of {name}", info, files, goal)
    yield size("Size of small forests, `scoring_only`", sg.log_model(model, scoring_only=True), files, 4)
    yield from attempt("S3", _on_s3, bench, models, df[df.k == 1], shape)
