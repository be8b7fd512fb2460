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
from benchmarks.harness import TASKS, agree, attempt, row
from benchmarks.product import transform


@functools.cache
def _loaded(path):
    return torch.load(path, weights_only=False)


def _run(network, values, shape):
    with torch.inference_mode():
        return network(torch.tensor(np.asarray(values), dtype=torch.float32).reshape(-1, *shape)).numpy()


def _frame(count, width, groups):
    values = np.random.default_rng(0).normal(size=(count, width)).astype(np.float32)
    return pd.DataFrame(
        {"k": np.arange(count) % groups, "x0": values[:, 0].astype(float), "features": list(values)}
    )


def _rows(bench, count, width, groups=1):
    _frame(count, width, groups).to_parquet(path := str(bench.path("rows")))
    return data.held(bench.spark.read.parquet(path).repartition(TASKS))


def _ours(df, uri, columns):
    return {
        "transform": lambda: transform(uri, df),
        "spark_udf": lambda: data.checksum(peers.with_spark_udf(df, uri, columns)),
    }


def _one_network(bench, name, network, shape, count, batch_size, goals):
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

    batched = predict_batch_udf(
        lambda: lambda x: _run(_loaded(path), x, shape),
        return_type=ArrayType(FloatType()),
        batch_size=batch_size,
        input_tensor_shapes=[[width]],
    )

    def partitions(rows):
        while batch := list(itertools.islice(rows, 1024)):
            yield from zip(
                (own.x0 for own in batch),
                _run(_loaded(path), [own.features for own in batch], shape).tolist(),
                strict=True,
            )

    stock_udf = mlflow.pyfunc.spark_udf(bench.spark, stock, result_type="array<float>")

    def jobs(rows):
        others = {
            "predict_batch_udf": lambda: rows.withColumn("prediction", batched("features")),
            "mapPartitions": lambda: rows.rdd.mapPartitions(partitions).toDF(
                "x0 double, prediction array<float>"
            ),
            "mlflow.pytorch": lambda: rows.withColumn("prediction", stock_udf(F.struct("features"))),
        }
        return _ours(rows, uri, ["features"]) | {
            peer: lambda scored=scored: data.checksum(scored()) for peer, scored in others.items()
        }

    chosen = jobs(df)
    if bench.quick:  # each of the others would start a worker that imports PyTorch
        del chosen["mapPartitions"], chosen["mlflow.pytorch"]
    times = bench.race(chosen, jobs(df.sample(0.02, seed=0)).values())
    agree([timing.result for timing in times.values()], [times["transform"].result] * len(times), 1e-5)
    best = min(times.keys() - {"transform", "spark_udf"}, key=lambda peer: times[peer].seconds)
    size = f"{count:,} rows of {width} values, one model"
    for (way, peer), goal in zip(
        (("transform", best), ("spark_udf", "predict_batch_udf")), goals, strict=True
    ):
        yield row(f"{name}, `{way}`", f"`{peer}`", times[way], times[peer], goal, size)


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
        return data.checksum(
            df.repartition(TASKS, "k").groupBy("k").applyInPandas(score, "x0 double, prediction array<float>")
        )

    uri = sg.log_model(networks, group_by="k", features=["features"]).model_uri
    times = bench.race(_ours(df, uri, ["k", "features"]) | {"by group": by_group})
    agree([own.result for own in times.values()], [times["by group"].result] * len(times), 1e-5)
    for way in ("transform", "spark_udf"):
        shape = f"{count:,} rows, {groups:,} groups"
        yield row(f"16-32-2, `{way}`", "`applyInPandas`", times[way], times["by group"], 1, shape)


def _few_rows_each(bench, groups, rows):
    networks = {key: _dense(16, 32, 2).eval() for key in range(groups)}
    df = _frame(groups * rows, 16, groups)
    sg.save_model(networks, path := bench.path("pack"), group_by="k", features=["features"])
    model = sg.load_model(path)

    def loop():
        values, result = torch.from_numpy(np.stack(df.features)), np.empty((len(df), 2), np.float32)
        with torch.inference_mode():
            for key, members in df.groupby("k").indices.items():
                result[members] = networks[key](values[members]).numpy()
        return result

    times = bench.race({"ours": lambda: model.predict(df), "loop": loop})
    agree(np.stack(times["ours"].result), times["loop"].result, 1e-5)
    shape = f"{len(df):,} rows, {groups:,} groups"
    yield row("16-32-2, `predict` on pandas", "a loop", times["ours"], times["loop"], 3, shape)


def _dense(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _convolutional():
    blocks = [(nn.Conv2d(*channels, 3), nn.ReLU(), nn.MaxPool2d(2)) for channels in ((1, 16), (16, 32))]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(800, 10))


def run(bench):
    torch.manual_seed(0)
    # The network, its input's shape, rows, the best batch size for predict_batch_udf, and the two targets.
    cases = {
        "16-32-2": (_dense(16, 32, 2), (16,), bench.size(500_000, 400), 4096, (1, 1)),
        "100-2560-2560-2": (_dense(100, 2560, 2560, 2), (100,), 50_000, 1024, (1, 1.5)),
        "Two convolutions": (_convolutional(), (1, 28, 28), 20_000, 256, (1, 1)),
    }
    for name, arguments in list(cases.items())[: bench.size(None, 1)]:
        yield from attempt(name, _one_network, bench, name, *arguments)
    yield from attempt("A network per group", _per_group, bench, *bench.size((500, 100_000), (10, 400)))
    yield from attempt("Few rows per network", _few_rows_each, bench, bench.size(2000, 10), 5)
