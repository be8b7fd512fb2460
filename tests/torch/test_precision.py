"""PyTorch keeps its flags for GPUs in a CPU build too."""

from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
from torch import backends

from mlflow_spark_groups.frameworks.torch import precision

OPERATIONS = "cudnn.conv", "cudnn.rnn", "cuda.matmul"


def _flags():
    return [attrgetter(name)(backends).fp32_precision for name in OPERATIONS]


@pytest.mark.skipif(
    not hasattr(backends, "_get_fp32_precision_state"), reason="reads the flags as they are stored"
)
@pytest.mark.parametrize(
    "choice",
    [
        "pass",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.set_float32_matmul_precision('high')",
    ],
)
def test_tf32_is_off_whatever_the_process_chose_and_the_choice_comes_back(choice):
    original = backends._get_fp32_precision_state()
    try:
        exec(choice, {"torch": torch})
        chosen = backends._get_fp32_precision_state()
        with precision.without_tf32():
            assert _flags() == ["ieee"] * 3
        assert backends._get_fp32_precision_state() == chosen
    finally:
        backends._set_fp32_precision_state(original)


def test_a_release_with_only_the_older_flags(monkeypatch):
    cudnn, matmul = SimpleNamespace(allow_tf32=True), SimpleNamespace(allow_tf32=False)
    monkeypatch.setattr(
        precision, "backends", SimpleNamespace(cudnn=cudnn, cuda=SimpleNamespace(matmul=matmul))
    )
    with precision.without_tf32():
        assert not cudnn.allow_tf32 and not matmul.allow_tf32
    assert cudnn.allow_tf32 and not matmul.allow_tf32
