"""What the compilers do not recognise stays uncompiled, as a later release of a library would bring it."""

import pickle

import lightgbm as lgb
import numpy as np
import pyarrow as pa
import pytest
import xgboost as xgb
from numpy.lib.recfunctions import append_fields
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    ExtraTreesRegressor,
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from mlflow_spark_groups.compiled.program import NotCompilable
from mlflow_spark_groups.frameworks import entries, xgboost
from mlflow_spark_groups.frameworks.sklearn import linear
from tests.compiled.oracle import MARKS, NUMBERS, Compiled, numbers, target

pytestmark = MARKS
X = numbers(0)
HEADS = [
    Ridge,
    lambda: RandomForestRegressor(2),
    lambda: GradientBoostingRegressor(n_estimators=2),
    lambda: HistGradientBoostingRegressor(max_iter=2),
    lambda: lgb.LGBMRegressor(n_estimators=2, n_jobs=1, verbose=-1, min_data=3),
    lambda: xgb.XGBRegressor(n_estimators=2, n_jobs=1, eta=0.2),
]


def why_not(model):
    return entries.encode(model, NUMBERS, set()).not_compiled


@pytest.mark.parametrize("seed", range(len(HEADS)))
def test_an_unknown_parameter_or_attribute_anywhere(seed):
    scaling = make_pipeline(SimpleImputer(), StandardScaler())
    joiner = make_column_transformer((scaling, ["a", "b"]), (OneHotEncoder(), ["d"]), remainder="passthrough")
    search = GridSearchCV(make_pipeline(joiner, HEADS[seed]()), {}, cv=2).fit(X, target(X))
    pipeline, random = search.best_estimator_, np.random.default_rng(seed)
    scaling, encoder, rest = (step for _, step, _ in pipeline[0].transformers_)
    parts = [search, pipeline, *pipeline, scaling, *scaling, encoder, rest]
    parts += [
        *np.ravel(getattr(pipeline[-1], "estimators_", []))[:1],
        getattr(pipeline[-1], "_Booster", search),
    ]
    for part in parts:
        assert why_not(search) is None
        name = random.choice(["{}", "{}_", "_{}"]).format("".join(random.choice(list("abcdefg"), 8)))
        setattr(part, name, [True, 0.5, "auto", np.ones(2)][random.integers(4)])
        assert f"{type(part).__name__} has '{name}'" in why_not(search)
        delattr(part, name)


def test_a_name_that_is_known_only_of_another_step():
    model = make_pipeline(StandardScaler(), Ridge()).fit(X, target(X))
    model[0].clip = True
    assert "'clip'" in why_not(model)


@pytest.mark.parametrize("make", HEADS[-2:])
def test_an_unknown_keyword_of_a_booster(make):
    assert "'clip_output'" in why_not(make().set_params(clip_output=1).fit(X, target(X)))


def test_an_unknown_field_of_a_node():
    def widened(nodes):
        return append_fields(nodes, "slope", np.zeros(len(nodes)), usemask=False)

    class Later:
        def __getstate__(self):
            return state | {"nodes": widened(state["nodes"])}

    tree = DecisionTreeRegressor().fit(X, target(X))
    state, tree.tree_ = tree.tree_.__getstate__(), Later()
    with pytest.raises(NotCompilable, match="node has 'slope'"):
        entries.compile_model(tree, NUMBERS)
    model = HEADS[3]().fit(X, target(X))
    for (predictor,) in model._predictors:
        predictor.nodes = widened(predictor.nodes)
    assert "node has 'slope'" in why_not(model)


def test_an_unknown_field_of_a_saved_booster(monkeypatch):
    light, extreme = (make().fit(X, target(X)) for make in HEADS[-2:])
    text, state = light.booster_.model_to_string(), extreme.get_booster().__getstate__()
    state["handle"] = state["handle"].replace(b"sum_hessian", b"slope_field")
    monkeypatch.setattr(xgboost, "saved_state", lambda booster: state)
    later = text.replace("\nshrinkage=", "\nslope=1\nshrinkage=")
    monkeypatch.setattr(lgb.Booster, "model_to_string", lambda *_, **__: later)
    assert "'slope'" in why_not(light) and "'slope_field'" in why_not(extreme)


def test_a_compiler_that_raises_steps_aside(monkeypatch):
    monkeypatch.setitem(vars(linear), "_head", lambda *_: 1 / 0)
    model = Ridge().fit(X, target(X))
    entry = entries.encode(model, NUMBERS, set())
    assert entry.flat is None and "ZeroDivisionError" in entry.not_compiled
    assert (entries.decode(entry).predict(X) == model.predict(X)).all()


@pytest.mark.parametrize("kind", [DecisionTreeRegressor, RandomForestRegressor, ExtraTreesRegressor])
def test_categorical_trees(kind):
    if "categorical_features" not in kind().get_params():
        pytest.skip("needs scikit-learn 1.10")
    assert "categorical" in why_not(kind(categorical_features=["c"], max_depth=3).fit(X, target(X)))
    Compiled(kind(categorical_features="from_dtype", max_depth=3).fit(X, target(X)), X).check(numbers(1))


def test_quantiles_that_cross():
    alphas = np.array([0.45, 0.5, 0.55])
    model = xgb.XGBRegressor(n_estimators=20, n_jobs=1, objective="reg:quantileerror", quantile_alpha=alphas)
    is_sorted = (np.diff(model.fit(X, target(X)).predict(numbers(1))) >= 0).all()
    if is_sorted:
        assert "sorts" in why_not(model)
    else:
        Compiled(model, X, 1e-5).check(numbers(1))


@pytest.mark.parametrize("leaves", [None, 60])  # the two ways of growing a tree mark their leaves differently
def test_a_forest_is_not_stored_twice(leaves):
    model = RandomForestRegressor(20, max_leaf_nodes=leaves, random_state=0).fit(X, target(X))
    Compiled(model, X)
    if leaves and "categorical_features" not in model.get_params():
        pytest.skip("the earlier node records have no room for what such leaves hold")
    remainder, whole = entries.encode(model, NUMBERS, set()).data, pickle.dumps(model)
    assert len(pa.compress(remainder, "zstd")) < 0.5 * len(pa.compress(whole, "zstd"))
