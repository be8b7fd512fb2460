"""Networks of one shape, scored as one batch, give what each gives alone."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mlflow_spark_groups.errors import ScoringError
from mlflow_spark_groups.frameworks.torch.stacking import Stack
from tests.support.data import assert_close, saved
from tests.torch.networks import dense, each_alone, rows_for

GROUPS = 20


class Scaled(nn.Module):
    def __init__(self, factor=2):
        super().__init__()
        self.layer, self.factor = nn.Linear(4, 1), factor

    def forward(self, x):
        return (self.layer(x) * self.factor).squeeze()

    def both(self, x):
        return {"score": self(x), "is_high": self(x) > 0}


class Tied(Scaled):
    def __init__(self):
        super().__init__()
        self.again = nn.Linear(4, 1)
        self.again.weight = self.layer.weight

    def forward(self, x):
        return self.layer(x) + self.again(x * x)


class Centred(Scaled):
    def forward(self, x):
        return self.layer(x - x.mean(dim=0))


class Branching(Scaled):
    def forward(self, x):
        return self.layer(x) if self.layer.bias > 0 else -self.layer(x)


class Aliased(Scaled):
    def __init__(self):
        super().__init__()
        self.kept = [self.layer.bias]

    def forward(self, x):
        return self.layer(x) + self.kept[0]


class Loose(Scaled):
    def __init__(self):
        super().__init__(torch.rand(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.LSTM(2, 3, batch_first=True)

    def forward(self, x):
        return self.cells(x.view(-1, 2, 2))[0][:, -1]


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.rand(3, 2))

    def forward(self, x):
        return nn.functional.embedding(x[:, 0].long(), self.table)


@pytest.fixture
def stacked(monkeypatch):
    """The number of networks in each batch that was scored as one."""
    torch.manual_seed(0)
    sizes, predict_each = [], Stack.predict_each

    def counting(self, members, rows, method):
        result = predict_each(self, members, rows, method)
        sizes.append(len(members))
        return result

    monkeypatch.setattr(Stack, "predict_each", counting)
    return sizes


def pack(networks, folder, **options):
    return saved(networks, folder / "pack", features=["x"], input_example=rows_for(networks, 2), **options)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("make", "is_stacked"),
    [
        (lambda: dense(4, 8, 2), True),
        (lambda: nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 2), nn.Flatten()), True),
        (Scaled, True),
        (Tied, True),
        (Branching, False),
        (Aliased, False),
        (Loose, False),
        (Recurrent, None),  # it depends on the release
    ],
)
def test_each_group_gets_its_own_networks_answer(make, is_stacked, rows, stacked, tmp_path):
    networks = {f"s{i}": make() for i in range(GROUPS)}
    df = rows_for(networks, rows)
    assert_close(pack(networks, tmp_path).predict(df).reshape(len(df), -1), each_alone(networks, df), 1e-5)
    assert is_stacked is None or stacked == [GROUPS] * is_stacked


def test_mixed_shapes_and_uneven_groups(stacked, tmp_path):
    makers = [Scaled, lambda: Scaled(3), lambda: dense(4, 5, 1), Branching]
    networks = {f"s{i}": makers[i % 4]() for i in range(8 * GROUPS)}
    model = pack(networks, tmp_path)

    @settings(max_examples=6)
    @given(st.integers(0, 1000))
    def check(seed):
        sizes = np.random.default_rng(seed).choice([0, 2, 5, 70], len(networks), p=[0.04, 0.48, 0.46, 0.02])
        df = rows_for(networks, sizes, seed)
        assert_close(model.predict(df), each_alone(networks, df)[:, 0], 1e-5)

    check()
    assert len(stacked) > 12


def test_a_method_with_named_outputs_in_small_batches(stacked, tmp_path):
    networks = {f"s{i}": Scaled() for i in range(GROUPS + 1)}
    df = rows_for(networks, 3)
    found, expected = (
        pack(networks, tmp_path, method="both", batch_size=7).predict(df),
        each_alone(networks, df),
    )
    assert_close(found["score"], expected[:, 0], 1e-5)
    assert list(found["is_high"]) == list(expected[:, 0] > 0) and stacked == [GROUPS + 1]


def test_a_network_that_reads_its_whole_group_sees_no_other_rows(stacked, tmp_path):
    networks = {f"s{i}": Centred() for i in range(GROUPS)}
    df = rows_for(networks, 4)
    assert_close(
        pack(networks, tmp_path, whole_groups=True).predict(df), each_alone(networks, df)[:, 0], 1e-5
    )
    assert stacked == [GROUPS]


def test_an_id_past_one_table_does_not_read_the_next_groups(tmp_path):
    networks = {f"s{i:02}": Table() for i in range(GROUPS)}
    df = pd.DataFrame({"store": list(networks), "x": list(np.zeros((GROUPS, 4), np.float32))})
    model = saved(networks, tmp_path / "pack", features=["x"], input_example=df)
    df.x[5][0] = 3
    with pytest.raises(ScoringError, match="s05"):
        model.predict(df)
