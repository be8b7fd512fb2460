"""PyTorch networks on Spark."""

import functools
import itertools

import mlflow
import numpy as np
import pandas as pd
import torch
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, FloatType
from torch import nn

import mlflow_spark_groups as sg
from benchmarks import data, peers
from benchmarks.harness import TASKS, Timing, agree, row


@functools.cache
def _loaded(path):
    return torch.load(path, weights_only=False)


def _run(network, values, shape):
    with torch.inference_mode():
        return network(torch.tensor(np.asarray(values), dtype=torch.float32).reshape(-1, *shape)).numpy()


def _rows(bench, count, width, groups=1):
    values = np.random.default_rng(0).normal(size=(count, width)).astype(np.float32)
    frame = pd.DataFrame(
        {"k": np.arange(count) % groups, "x0": values[:, 0].astype(float), "features": list(values)}
    )
    frame.to_parquet(path := str(bench.path("rows")))
    return data.held(bench.spark.read.parquet(path).repartition(TASKS))


def _checksum(scored):
    return data.checksum(scored.withColumn("prediction", F.col("prediction")[0].cast("double")))


def _ours(df, uri, columns):
    return {
        "transform": lambda: _checksum(sg.load_model(uri).transform(df)),
        "spark_udf": lambda: _checksum(peers.with_spark_udf(df, uri, columns)),
    }


def _one_network(bench, name, network, shape, count, targets):
    width = int(np.prod(shape))
    df, path = _rows(bench, count, width), str(bench.path("network"))
    torch.save(network.eval(), path)
    uri = sg.log_model(network, features=["features"], input_shapes={"features": shape}).model_uri
    flat = nn.Sequential(nn.Unflatten(1, shape), network).eval()
    signature = mlflow.models.infer_signature(np.zeros((2, width), np.float32))
    mlflow.pytorch.save_model(
        flat,
        stock := str(bench.path("stock")),
        signature=signature,
        serialization_format="pickle",
        pip_requirements=["torch"],
    )

    def batched(size):
        udf = predict_batch_udf(
            lambda: lambda x: _run(_loaded(path), x, shape),
            return_type=ArrayType(FloatType()),
            batch_size=size,
            input_tensor_shapes=[[width]],
        )
        return lambda: _checksum(df.withColumn("prediction", udf("features")))

    def partitions(rows):
        while batch := list(itertools.islice(rows, 1024)):
            yield from zip(
                (own.x0 for own in batch),
                _run(_loaded(path), [own.features for own in batch], shape).tolist(),
                strict=True,
            )

    def with_stock():
        udf = mlflow.pyfunc.spark_udf(bench.spark, stock, result_type="array<float>")
        return _checksum(df.withColumn("prediction", udf(F.struct("features"))))

    sizes = bench.size((256, 1024, 4096), (256,))
    times = bench.race(
        _ours(df, uri, ["features"])
        | {size: batched(size) for size in sizes}
        | {
            "mapPartitions": lambda: _checksum(
                df.rdd.mapPartitions(partitions).toDF("x0 double, prediction array<float>")
            ),
            "mlflow.pytorch": with_stock,
        }
    )
    agree([own.result for own in times.values()], [times["transform"].result] * len(times), 1e-5)
    # A row at a time is timed on a tenth of the rows.
    by_row = F.udf(lambda x: _run(_loaded(path), x, shape)[0].tolist(), "array<float>")
    tenth = data.held(df.sample(0.1, seed=0))
    timing = bench.race({"": lambda: _checksum(tenth.withColumn("prediction", by_row("features")))})[""]
    job = f"{name}, {count:,} rows"
    best = min(sizes, key=lambda size: times[size].seconds)
    for way, target in zip(("transform", "spark_udf"), targets, strict=True):
        yield row(f"{job}, {way}", f"predict_batch_udf ({best})", times[way], times[best], target)
    for peer in ("mapPartitions", "mlflow.pytorch"):
        yield row(f"{job}, transform", peer, times["transform"], times[peer], 1)
    yield row(
        f"{job}, transform",
        "row UDF (a tenth, times ten)",
        times["transform"],
        Timing(10 * timing.seconds, None, timing.memory),
        1,
    )


def _per_group(bench, groups, count):
    networks = {key: _dense(16, 32, 2).eval() for key in range(groups)}
    df, path = _rows(bench, count, 16, groups), str(bench.path("networks"))
    torch.save(networks, path)

    def score(rows):
        return pd.DataFrame(
            {
                "x0": rows.x0,
                "prediction": list(_run(_loaded(path)[rows.k.iloc[0]], np.stack(rows.features), (16,))),
            }
        )

    def by_group():
        return _checksum(
            df.repartition(TASKS, "k").groupBy("k").applyInPandas(score, "x0 double, prediction array<float>")
        )

    uri = sg.log_model(networks, group_by="k", features=["features"]).model_uri
    times = bench.race(_ours(df, uri, ["k", "features"]) | {"by group": by_group})
    agree([own.result for own in times.values()], [times["by group"].result] * len(times), 1e-5)
    for way in ("transform", "spark_udf"):
        yield row(
            f"{groups} networks, {count:,} rows, {way}", "applyInPandas", times[way], times["by group"], 1
        )


def _dense(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def run(bench):
    torch.manual_seed(0)
    yield from _one_network(
        bench,
        "Network 100-2560-2560-2",
        _dense(100, 2560, 2560, 2),
        (100,),
        bench.size(50_000, 400),
        (None, 1.5),
    )
    if not bench.quick:
        yield from _one_network(bench, "Network 16-32-2", _dense(16, 32, 2), (16,), 500_000, (1, 1))
        convolutions = [
            nn.Conv2d(1, 16, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 32, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
        yield from _one_network(
            bench,
            "Convolutional network",
            nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(800, 10)),
            (1, 28, 28),
            20_000,
            (1, 1),
        )
    yield from _per_group(bench, bench.size(500, 10), bench.size(100_000, 400))
