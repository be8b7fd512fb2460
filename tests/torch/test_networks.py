"""Networks score as the local module does in eval mode."""

import copy
import subprocess
import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import functions as F
from torch import nn

import mlflow_spark_groups as sg
from mlflow_spark_groups.frameworks.torch import fast_layers, scoring_module
from tests.support.data import assert_close, sales, saved, to_spark, trained
from tests.support.servers import model_server
from tests.torch.networks import Recommender, dense

X = np.random.default_rng(0).normal(size=(30, 6)).astype(np.float32)
ROWS = pd.DataFrame({"features": list(X)})


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def local(module, *inputs, method="forward"):
    with torch.no_grad():
        return getattr(copy.deepcopy(module).eval(), method)(*map(torch.tensor, inputs))


def close(ours, theirs):
    assert_close(np.stack(list(ours)), theirs, 1e-5)


def one(module, path, features=("features",), **options):
    return saved(module, path, group_by=None, features=features, **options)


def test_every_interface_matches_the_module_and_leaves_it_as_it_was(
    spark, tiny_batches, experiment, tmp_path
):
    module = dense(6, 16, 2)
    before, expected = copy.deepcopy(module.state_dict()), local(module, X)
    uri = sg.log_model(module, features=["features"], batch_size=4).model_uri
    model, df = sg.load_model(uri), to_spark(spark, ROWS, tmp_path)
    close(model.predict(ROWS), expected)
    close(model.transform(ROWS).prediction, expected)
    close(mlflow.pyfunc.load_model(uri).predict(ROWS), expected)
    assert model.predict(ROWS[:0]).shape == (0, 2) and model.predict(ROWS[:1]).shape == (1, 2)
    udf = mlflow.pyfunc.spark_udf(spark, uri)
    for scored in (
        model.transform(df),
        df.withColumn("prediction", udf(F.struct("features"))),
        df.withColumn("prediction", udf("features")),
    ):
        assert dict(scored.dtypes)["prediction"] == "array<float>"
        close([row.prediction for row in scored.collect()], expected)
    for own in (module, model[()]):
        assert own.training and all(torch.equal(own.state_dict()[name], before[name]) for name in before)

    from pyspark.ml.functions import array_to_vector

    close(
        [
            row.prediction
            for row in model.transform(df.select(array_to_vector("features").alias("features"))).collect()
        ],
        expected,
    )


def test_serving(tmp_path):
    one(module := dense(6, 16, 2), tmp_path / "pack")
    with model_server(tmp_path / "pack", tmp_path) as post:
        answer = post({"dataframe_records": [{"features": row} for row in X.tolist()]}).json()
    close(answer["predictions"], local(module, X))


def test_named_inputs_of_mixed_dtype_and_a_dict_as_a_struct(spark, experiment, tmp_path):
    module, users = Recommender(10, 4), np.arange(30, dtype=np.int32) % 10
    rows = pd.DataFrame({"context": list(X[:, :3].astype(float)), "user": users})
    expected = local(module, users, X[:, :3])
    uri = sg.log_model(module, features=["context", "user"]).model_uri
    df = to_spark(spark, rows, tmp_path)
    for scored in (
        sg.load_model(uri).transform(df),
        df.withColumn("prediction", mlflow.pyfunc.spark_udf(spark, uri)(F.struct("user", "context"))),
    ):
        result = [row.prediction for row in scored.collect()]
        close([own.scores for own in result], expected["scores"])
        assert [own.best for own in result] == expected["best"].tolist()
    by_method = one(module, tmp_path / "pack", ["user", "context"], method="predict")
    close(by_method.predict(rows), local(module, users, X[:, :3], method="predict"))


def test_scalar_columns_shapes_hooks_and_lower_precision(tmp_path):
    module, columns = dense(6, 16, 1), list("abcdef")
    frame = pd.DataFrame(X.round(), columns=columns).astype({"a": int})
    expected = local(module, X.round())[:, 0]
    close(one(module, tmp_path / "scalars", columns).predict(frame), expected)
    rough = one(module, tmp_path / "rough", columns, precision="bfloat16").predict(frame)
    assert 1e-5 < np.abs(rough - expected.numpy()).max() < 0.05

    convolution = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten())
    model = one(convolution, tmp_path / "shaped", input_shapes={"features": (1, 2, 3)})
    for cells in (list(X), list(X.reshape(-1, 1, 2, 3)), X.reshape(-1, 1, 2, 3).tolist()):
        close(model.predict(pd.DataFrame({"features": cells})), local(convolution, X.reshape(-1, 1, 2, 3)))

    hooks = {"preprocess": lambda columns: columns["features"] * 2, "postprocess": lambda out: (out, out > 0)}
    parts = one(module, tmp_path / "hooked", **hooks).predict(ROWS)
    close(parts["_0"], local(module, X * 2)[:, 0])
    assert parts["_1"].tolist() == (parts["_0"] > 0).tolist()


@pytest.mark.parametrize(
    "cells", [[X[0], None], [X[0], X[0, :5]], [X[0, :5], X[0]], [X[0, :5]], [[1.0] * 5 + [None]], [1.0]]
)
def test_a_bad_array_names_the_column_and_the_shape(tmp_path, cells):
    with pytest.raises(sg.GroupsError, match=r"'features' must hold numeric arrays of shape \(6,\)"):
        one(dense(6, 4, 2), tmp_path / "pack").predict(pd.DataFrame({"features": cells}))


def test_a_network_per_group_fitted_on_executors(spark, experiment, tmp_path):
    def fit(rows):
        module = dense(2, 4, 1)
        nn.init.constant_(module[-1].bias, 100.0 * rows.store[0])
        return module

    df = sales(4, 10)
    model = trained(to_spark(spark, df, tmp_path), fit, test_size=0.3)
    assert model.groups.rmse.notna().all()
    for key, rows in model.transform(to_spark(spark, df, tmp_path)).toPandas().groupby("store"):
        assert model[key][-1].bias.item() == 100 * key
        close(rows.prediction, local(model[key], rows[["price", "promo"]].to_numpy(np.float32))[:, 0])


def test_a_scripts_class_loads_in_a_new_process_with_its_tied_weights(tmp_path):
    script = """
import torch, mlflow_spark_groups as sg
class Tied(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.first, self.second = torch.nn.Linear(size, size), torch.nn.Linear(size, size)
        self.second.weight = self.first.weight
    def forward(self, x):
        return self.second(self.first(x).relu())
sg.save_model(Tied(6), "pack", features=["features"])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    model = sg.load_model(tmp_path / "pack")
    module = model[()]
    assert module.first.weight is module.second.weight and module.first.weight.requires_grad
    close(model.predict(ROWS), local(module, X))
    assert "torch==" in (tmp_path / "pack" / "requirements.txt").read_text()


@given(st.sampled_from([fast_layers._transposed, fast_layers._onednn]), *[st.integers(1, 300)] * 3)
def test_each_back_end_is_a_linear_layer(backend, rows, inputs, outputs):
    x = torch.randn(rows, inputs).relu()
    weight = torch.randn(outputs, inputs)
    bias = torch.randn(outputs)
    x[0, 0] = torch.nan
    assert_close(backend(weight, bias)(x), x.double() @ weight.double().T + bias, 1e-5)


def test_a_wide_network_scores_the_same_on_the_back_end_that_it_chose(tmp_path):
    module, values = dense(6, 512, 512), np.tile(X, (10, 1))
    close(
        one(module, tmp_path / "pack").predict(pd.DataFrame({"features": list(values)})),
        local(module, values),
    )
    assert (512, 512) in fast_layers._winners


class Viewer(nn.Module):
    """Calls ``view`` on its convolutions' result, which works only in PyTorch's own layout."""

    def __init__(self):
        super().__init__()
        steps = [nn.LeakyReLU(inplace=True), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2)]
        self.steps, self.head = nn.Sequential(*steps, nn.Conv2d(8, 8, 2)), nn.Linear(32, 2)

    def forward(self, images):
        return self.head(self.steps(images).view(len(images), -1))


@pytest.mark.parametrize("winner", [None, fast_layers._in_order, fast_layers._channels_last])
def test_convolutions_score_the_same_in_either_layout(tmp_path, monkeypatch, winner):
    module, images = Viewer(), torch.randn(40, 3, 8, 8).numpy()
    case = (repr(module.steps), images.shape[1:])
    monkeypatch.setattr(fast_layers, "_winners", {case: winner} if winner else {})
    model = one(module, tmp_path / "pack", input_shapes={"features": (3, 8, 8)})
    close(model.predict(pd.DataFrame({"features": list(images)})), local(module, images.copy()))
    assert list(fast_layers._winners) == [case]


@pytest.mark.parametrize(
    ("addresses", "visible", "device"), [([], "", "cpu"), (["1"], "", "cuda:1"), (["3"], "2,3", "cuda:1")]
)
def test_auto_takes_the_gpu_that_spark_assigned(monkeypatch, addresses, visible, device):
    from pyspark import TaskContext
    from pyspark.resource import ResourceInformation

    monkeypatch.setattr(TaskContext, "_taskContext", None)
    TaskContext._getOrCreate()._resources = {"gpu": ResourceInformation("gpu", addresses)}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert scoring_module.choose_device("auto") == torch.device(device)


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y[:, :1].squeeze(),
        lambda y: y.squeeze(),
        lambda y: y[:, None].squeeze(0),
        lambda y: y.squeeze().softmax(dim=1),
        lambda y: y.reshape(-1, 2, 2).squeeze().mean(dim=1),
        lambda y: {"score": y[:, :1].squeeze(), "embedding": y.squeeze()},
    ],
    ids=["scalar", "vector", "first_axis", "raises_inside", "other_axis_inside", "dict"],
)
@pytest.mark.parametrize("batch_size", [1, 29])
def test_a_network_that_squeezes_takes_a_batch_of_one_row(tmp_path, finish, batch_size):
    class Squeezing(nn.Linear):
        def forward(self, x):
            return finish(super().forward(x))

    module = Squeezing(6, 4)
    model = one(module, tmp_path / "pack", batch_size=batch_size, input_example=ROWS[:1])
    expected = local(module, X)
    for count in (30, 1):
        scored = model.transform(ROWS[:count])
        if isinstance(expected, dict):
            for name, part in expected.items():
                close([row[name] for row in scored.prediction], part[:count])
        else:
            close(
                scored.prediction, expected[:count].reshape(count, *expected.shape[-1:][: expected.ndim - 1])
            )
