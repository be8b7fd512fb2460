import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from mlflow_spark_groups.frameworks.torch.stacking import Stack
from tests.support.data import assert_close, saved
from tests.torch.networks import Recommender, dense, each_alone, rows_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
X = np.random.default_rng(0).normal(size=(3000, 1, 2, 3)).astype(np.float32)


@pytest.mark.parametrize("device", ["auto", "cuda:0", "cpu"])
def test_weights_from_a_gpu_score_on_either_device(tmp_path, device):
    module = nn.Sequential(nn.Conv2d(1, 64, 2), nn.Conv2d(64, 64, 1), nn.Flatten(), dense(128, 16, 2)).eval()
    expected = module(torch.tensor(X)).detach()
    options = {
        "input_shapes": {"x": (1, 2, 3)},
        "device": device,
        "postprocess": lambda y: (y, torch.full([len(y)], y.is_cuda)),
    }
    model = saved(module.cuda(), tmp_path / "pack", group_by=None, features=["x"], **options)
    scores, on_gpu = model.predict(pd.DataFrame({"x": list(X)})).values()
    assert_close(scores, expected, 1e-5)
    assert set(on_gpu) == {device != "cpu"}
    assert not model[()][0].weight.is_cuda and module[0].weight.is_cuda


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05), ("float16", 0.01)]
)
def test_ids_and_precisions(tmp_path, precision, tolerance):
    module, users, context = Recommender(10, 4), np.arange(len(X)) % 10, X[:, 0, 0]
    options = {"features": ["user", "context"], "method": "predict", "precision": precision}
    model = saved(module, tmp_path / "pack", group_by=None, **options)
    expected = module.predict(torch.tensor(users), torch.tensor(context)).detach()
    assert_close(model.predict(pd.DataFrame({"user": users, "context": list(context)})), expected, tolerance)


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs the newer precision flags")
def test_a_process_that_chose_tf32_gets_float32_and_keeps_its_choice(tmp_path):
    module = nn.Sequential(nn.Conv2d(1, 64, 2), nn.Conv2d(64, 64, 1), nn.Flatten(), dense(128, 256, 2)).eval()
    model = saved(module, tmp_path / "pack", group_by=None, features=["x"], input_shapes={"x": (1, 2, 3)})
    expected = module(torch.tensor(X)).detach()
    with torch.backends.flags(fp32_precision="tf32"):
        assert_close(model.predict(pd.DataFrame({"x": list(X)})), expected, 1e-5)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_networks_of_one_shape_are_one_batch(tmp_path, monkeypatch):
    networks, devices, predict_each = {f"s{i}": dense(4, 32, 2) for i in range(40)}, [], Stack.predict_each

    def noting(self, *given):
        result = predict_each(self, *given)
        devices.append(self._device.type)
        return result

    monkeypatch.setattr(Stack, "predict_each", noting)
    df = rows_for(networks, 5)
    assert_close(
        saved(networks, tmp_path / "pack", features=["x"]).predict(df), each_alone(networks, df), 1e-5
    )
    assert devices == ["cuda"]
