import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from mlflow_spark_groups.errors import GroupsError
from mlflow_spark_groups.evaluation.metrics import REGRESSION, Gate, Metrics, Predictions, loss, measure

SIZES = st.lists(st.integers(2, 9), min_size=1, max_size=4)


def groups(sizes, *arrays):
    return enumerate(zip(*(np.split(array, np.cumsum(sizes)[:-1]) for array in arrays), strict=True))


@given(SIZES, st.integers(0, 99), st.sampled_from([(), (2,)]))
def test_regression_metrics_are_scikit_learns(sizes, seed, targets):
    random = np.random.default_rng(seed)
    truth, predicted = random.integers(0, 2, (2, sum(sizes), *targets)) + 1e6
    weights = random.integers(1, 4, sum(sizes)).astype(float)
    ours = Metrics().measure(Predictions(truth, predicted, False, np.array(sizes), weights), None)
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


@given(SIZES, st.integers(0, 99))
def test_further_regression_metrics(sizes, seed):
    random, sizes = np.random.default_rng(seed), np.array([*sizes, 0])
    truth, predicted, weights, scales = random.uniform(0.1, 9, (4, sizes.sum()))
    truth[0] = 0
    metrics = Metrics.parse(["mape", "smape", {"worst": oracle.max_error}], "bias", None, forecasts=True)
    found = Predictions(truth, predicted, False, sizes, weights, scales=scales)
    ours = pickle.loads(pickle.dumps(metrics)).measure(found, False)
    for i, (y, p, w, scale) in groups(sizes[:-1], truth, predicted, weights, scales):
        expected = {
            "mape": oracle.mean_absolute_percentage_error(y, p, sample_weight=w),
            "smape": np.average(2 * abs(y - p) / (y + p), weights=w),
            "wape": (w * abs(y - p)).sum() / (w * y).sum(),
            "bias": np.average(p - y, weights=w),
            "mase": np.average(abs(y - p) / scale, weights=w),
            "worst": abs(y - p).max(),
        }
        assert {name: ours[name][i] for name in expected} == pytest.approx(expected)
    for name in metrics.names:
        assert np.isnan(ours[name][-1])
        np.testing.assert_equal(metrics.measure(found, False, only=name), {name: ours[name]})


@pytest.mark.parametrize("labels", [[0, 1], [False, True], ["a", "b"], [3, 5, 8]])
def test_metrics_of_probabilities_are_scikit_learns(labels):
    random, sizes = np.random.default_rng(0), np.array([40, 25, 60, 0, 2])
    truth, weights = random.choice(labels, sizes.sum()), random.uniform(0.1, 3, sizes.sum())
    truth[-2:] = labels[0]
    votes = random.multinomial(4, np.ones(len(labels)) / len(labels), sizes.sum()) / 4  # ties and zeros
    found = Predictions(truth, truth, True, sizes, weights, {}, votes, labels)
    ours = Metrics.parse("log_loss", "roc_auc", True).measure(found, None)
    for i, (y, p, w) in list(groups(sizes, truth, votes, weights))[:3]:
        area = oracle.roc_auc_score(y, p if len(labels) > 2 else p[:, 1], sample_weight=w, multi_class="ovr")
        assert ours["roc_auc"][i] == pytest.approx(area)
        assert ours["log_loss"][i] == pytest.approx(oracle.log_loss(y, p, sample_weight=w))
    assert np.isnan(ours["roc_auc"][3:]).all()


@pytest.mark.parametrize(
    ("metrics", "select", "message"),
    [
        ("mse", None, "no metric 'mse'. Choose from r2, rmse"),
        (None, "roc_auc", "'roc_auc' is for classifiers"),
        (["mase"], None, "'mase' is for forecasters"),
        ({"rows": max}, None, "such as 'my_rows'"),
        ({"parent_cost": max}, None, "such as 'my_parent_cost'"),
        ({"my cost": max}, None, "cannot be named 'my cost'"),
        ({"cost": 3}, None, "must be a function"),
        (max, None, "dict from name to function"),
        (None, ["mae"], "Select by a metric's name"),
    ],
)
def test_metrics_that_cannot_be_measured_are_refused(metrics, select, message):
    with pytest.raises(GroupsError, match=message):
        Metrics.parse(metrics, select, False)


def test_an_undefined_metric_is_nan():
    found = Predictions(np.array([np.inf, 1, 0, 0, 0, 0]), np.array([1, 1, 0, 0, 0, 1]), False, [2] * 3, None)
    scores = Metrics.parse("wape", None, False).measure(found, None)
    np.testing.assert_equal([scores["r2"], scores["wape"]], [[np.nan, 1, 0], [np.nan, 0, np.nan]])


def test_a_selected_function_is_a_named_loss_that_gates_can_use():
    assert Metrics.parse(None, oracle.max_error, False).select_for(False) == "max_error"
    assert Metrics.parse(None, lambda y, p: 0, False).names[-1] == "loss"
    metrics = Metrics.parse({"Cost": max}, max, False)
    gate = Gate.parse("Cost < 1E1 AND cost > 0", metrics.names)
    assert gate.passes({metrics.select: np.array([3, 30])}).tolist() == [True, False]
    assert [loss(name, [-2])[0] for name in ("Cost", "mae", "bias", "r2")] == [-2, -2, 2, 2]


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
