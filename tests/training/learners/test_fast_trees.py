"""The fast learners of tree ensembles give the estimator that ``fit`` does, whatever its parameters."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Ridge
from sklearn.model_selection import ParameterSampler
from xgboost import XGBClassifier, XGBRegressor, XGBRFRegressor

from mlflow_spark_groups.training import learners
from mlflow_spark_groups.training.learners import fast
from mlflow_spark_groups.training.learners.fast import shortcut
from tests.support.data import trained

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment"), pytest.mark.filterwarnings("ignore")]
FEATURES = ["a", "unit price", "n", "flag"]
TREE = {
    "max_depth": [None, 2, 4],
    "min_samples_leaf": [1, 3, 0.1],
    "min_samples_split": [2, 9, 0.3],
    "max_features": [None, "sqrt", 0.5],
    "max_leaf_nodes": [None, 4],
    "ccp_alpha": [0.0, 0.01],
}
STAGES = TREE | {"subsample": [1.0, 0.6], "n_iter_no_change": [None, None, 1], "learning_rate": [0.1, 0.7]}
LIGHTGBM = {
    "boosting_type": ["gbdt", "dart", "rf"],
    "subsample": [0.9, 0.7],
    "subsample_freq": [1],
    "colsample_bytree": [1.0, 0.5],
    "min_child_samples": [2, 20],
    "max_bin": [7, 255],
    "verbose": [-1],
}
XGBOOST = {
    "tree_method": [None, "exact", "approx"],
    "subsample": [None, 0.7],
    "colsample_bylevel": [None, 0.5],
    "max_bin": [None, 8],
    "gamma": [None, 0.5],
    "missing": [np.nan, 2.0],
}
SPACES = {
    ensemble.RandomForestRegressor: TREE | {"criterion": ["squared_error", "absolute_error"]},
    ensemble.ExtraTreesClassifier: TREE | {"bootstrap": [False, True], "criterion": ["gini", "entropy"]},
    ensemble.GradientBoostingRegressor: STAGES | {"loss": ["squared_error", "absolute_error", "quantile"]},
    ensemble.GradientBoostingClassifier: STAGES,
    ensemble.IsolationForest: {
        "max_samples": ["auto", 0.5, 25],
        "max_features": [1.0, 2],
        "bootstrap": [False, True],
        "contamination": ["auto", 0.2],
    },
    LGBMRegressor: LIGHTGBM | {"objective": [None, "huber", "quantile"]},
    LGBMClassifier: LIGHTGBM,
    XGBRegressor: XGBOOST | {"objective": ["reg:squarederror", "reg:absoluteerror"]},
    XGBClassifier: XGBOOST | {"eval_metric": [None, "auc"]},
}


def untidy(seed, estimator):
    """Uneven groups with ties, a constant column and, where the estimator takes them, nulls."""
    random, parts = np.random.default_rng(seed), []
    for store, count in enumerate([60, 45, 21, 300, 33, 80, 40]):
        columns = random.normal(size=count), random.normal(size=count).round(1), random.integers(0, 5, count)
        X = pd.DataFrame(dict(zip(FEATURES, [*columns, random.random(count) < 0.5], strict=True)))
        y = X.a + X.n * X.flag + random.normal(size=count)
        if is_classifier(estimator):
            y = pd.qcut(y, 2 + (seed + (store == 4)) % 2, labels=False)
            y = y if isinstance(estimator, XGBClassifier) else y.map(dict(enumerate("xzy")))
        if store == 5 and not type(estimator).__name__.startswith(("Gradient", "Extra", "Random")):
            X.loc[::7, "a"] = np.nan
        parts.append(X.assign(store=store, sales=y, n=X.n * (store != 6)))
    return pd.concat(parts, ignore_index=True)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", SPACES, ids=lambda kind: kind.__name__)
def test_the_model_equals_the_estimators_own(kind, seed, monkeypatch):
    made, make = [], learners.learner_for
    monkeypatch.setattr(learners, "learner_for", lambda *arguments: made.append(make(*arguments)) or made[-1])
    monkeypatch.setattr(shortcut, "SAVING", 60)  # a busy machine must not decide which path is tested
    (parameters,) = ParameterSampler(SPACES[kind], 1, random_state=seed)
    estimator = kind(n_estimators=4, random_state=seed, **parameters)
    df = untidy(seed, estimator)
    model = trained(df, estimator)
    assert len(made) == 1, "the fast path was withdrawn"
    assert "array_fit" not in type(made[0]).__module__ and made[0].taken > 3, "no fast path"
    for key, rows in df.groupby("store"):
        own = clone(estimator).fit(rows[FEATURES], rows.sales)
        assert shortcut.same(model[key], own), key
        found, expected = model.predict(rows), own.predict(rows[FEATURES])
        assert found.tolist() == (
            expected.tolist() if is_classifier(own) else pytest.approx(expected, abs=1e-5)
        )


@pytest.mark.parametrize(
    "estimator",
    [
        LGBMRegressor(objective=np.subtract),
        LGBMRegressor(early_stopping_rounds=3),
        LGBMClassifier(class_weight="balanced"),
        XGBRegressor(callbacks=[object()]),
        XGBRegressor(early_stopping_rounds=3),
        XGBRFRegressor(),
        ensemble.GradientBoostingRegressor(init=Ridge()),
        ensemble.GradientBoostingRegressor(loss="huber"),
        ensemble.RandomForestRegressor(min_weight_fraction_leaf=0.1),
        ensemble.IsolationForest(warm_start=True),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_odd_parameters_are_left_to_fit(estimator):
    found = fast.learner_class(estimator.set_params(random_state=0))
    assert found.__module__.endswith((".estimator", ".array_fit"))


@pytest.mark.parametrize("kind", SPACES, ids=lambda kind: kind.__name__)
def test_a_parameter_of_a_later_release_is_left_to_fit(kind):
    estimator = kind(random_state=0)
    assert issubclass(fast.learner_class(estimator), shortcut.ShortcutLearner)
    estimator.trim_outliers = None
    assert not issubclass(fast.learner_class(estimator), shortcut.ShortcutLearner)
