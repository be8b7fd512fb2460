import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from mlflow_spark_groups.errors import GroupsError
from mlflow_spark_groups.evaluation.metrics import REGRESSION, Gate, measure

SIZES = st.lists(st.integers(2, 9), min_size=1, max_size=4)


def groups(sizes, *arrays):
    return enumerate(zip(*(np.split(array, np.cumsum(sizes)[:-1]) for array in arrays), strict=True))


@given(SIZES, st.integers(0, 99), st.sampled_from([(), (2,)]))
def test_regression_metrics_are_scikit_learns(sizes, seed, targets):
    random = np.random.default_rng(seed)
    truth, predicted = random.integers(0, 2, (2, sum(sizes), *targets)) + 1e6
    weights = random.integers(1, 4, sum(sizes)).astype(float)
    ours = measure(truth, predicted, False, sizes, weights)
    for i, (y, p, w) in groups(sizes, truth, predicted, weights):
        for name, own in zip(
            REGRESSION,
            (oracle.r2_score, oracle.root_mean_squared_error, oracle.mean_absolute_error),
            strict=True,
        ):
            assert ours[name][i] == pytest.approx(own(y, p, sample_weight=w), abs=1e-9)


@given(SIZES, st.integers(0, 99), st.sampled_from([[0, 1], [False, True], [1, 2, 3], ["a", "b"]]))
def test_classification_metrics_are_scikit_learns(sizes, seed, labels):
    truth, predicted = np.random.default_rng(seed).choice(labels, (2, sum(sizes)))
    ours = measure(truth, predicted, True, sizes)
    for i, (y, p) in groups(sizes, truth, predicted):
        average = "binary" if {*truth} <= {0, 1} else "macro"
        own = oracle.precision_recall_fscore_support(y, p, average=average, zero_division=0)[:3]
        assert [ours[name][i] for name in ("precision", "recall", "f1")] == pytest.approx(own)
        assert ours["accuracy"][i] == pytest.approx(oracle.accuracy_score(y, p))


def test_a_gate_needs_every_condition_and_nan_misses():
    scores = {"r2": np.array([0.8, 0.8, 0.75, np.nan]), "mae": np.array([3, 4, 0, 0])}
    assert Gate.parse("R2 > .75 and mae<=3", REGRESSION).passes(scores).tolist() == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize(
    "text", ["", "r2", "r2 > high", "r2 > 0,75", "auc > 0.5", "r2 > 0.1 or mae < 1", "__import__('os')"]
)
def test_anything_else_is_not_a_gate(text):
    with pytest.raises(GroupsError, match="Compare one of r2, rmse, mae"):
        Gate.parse(text, REGRESSION)
