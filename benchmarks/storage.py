"""Storing forests on S3 when each request takes 20 ms."""

import io
import os
from unittest.mock import patch

import boto3
import joblib
import mlflow

import mlflow_spark_groups as sg
from benchmarks import data, native
from benchmarks.harness import agree, row
from tests.support.proxy import fault_proxy
from tests.support.servers import make_s3_bucket, s3_server


def run(bench):
    groups = bench.size(2000, 20)
    df = native.frame(groups, groups * 200)
    models = dict(
        sg.load_model(sg.train(df, data.forest(), group_by="k", target="y", progress=False).model_uri)
    )
    (folder := bench.path("s3")).mkdir()
    with (
        s3_server(folder) as server,
        fault_proxy(server, latency=0.02) as slow,
        patch.dict(os.environ, MLFLOW_S3_ENDPOINT_URL=slow.url),
    ):
        bucket = make_s3_bucket(server)
        client = boto3.client("s3", endpoint_url=slow.url)
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("on S3", f"spark-s3://{bucket}/ours"))

        def upload_each():
            for key, model in models.items():
                joblib.dump(model, file := io.BytesIO(), compress=3)
                client.put_object(Bucket=bucket, Key=f"recipe/{key}.joblib", Body=file.getvalue())

        times = bench.race({"ours": lambda: sg.log_model(models, group_by="k"), "each": upload_each})
        sample = df[df.k == 1]
        theirs = joblib.load(
            io.BytesIO(client.get_object(Bucket=bucket, Key="recipe/1.joblib")["Body"].read())
        )
        agree(
            sg.load_model(times["ours"].result.model_uri).predict(sample),
            theirs.predict(sample[native.FEATURES]),
        )
    yield row(
        f"Store {groups:,} forests on S3, 20 ms a request",
        "an upload per group",
        times["ours"],
        times["each"],
        10,
    )
