"""What is measured, what is reported, and what a failed check withdraws."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import mlflow_spark_groups as sg
from mlflow_spark_groups.frameworks.sklearn import trees
from mlflow_spark_groups.training.learners.fast import linear, shortcut
from tests.support.data import FEATURES, assert_close, fit_each, predict_each, sales, saved, to_spark, trained

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment")]


@pytest.mark.parametrize("container", [pd.DataFrame, dict])
def test_the_point_prediction_is_measured_among_several_outputs(container):
    def band(name):
        def predict(model, rows):
            point = model.predict(rows[FEATURES])
            return container({"low": point - 9, name: point, "high": point + 9})

        return predict

    candidates = {
        "awful": lambda r: Ridge().fit(r[FEATURES], -r.sales),
        "good": lambda r: Ridge().fit(r[FEATURES], r.sales),
    }
    table = trained(sales(), candidates, predict=band("yhat"), test_size=0.25).groups
    assert set(table.candidate) == {"good"}
    assert_close(table.rmse, trained(sales(), Ridge(), test_size=0.25).groups.rmse)
    with pytest.raises(sg.GroupsError, match="none is named as the prediction of sales"):
        trained(sales(), candidates, predict=band("middle"), test_size=0.25)


def test_a_candidate_that_fails_is_reported():
    with pytest.warns(
        sg.GroupsWarning, match="(?s)A candidate failed in 6 groups.*'near' failed.*n_neighbors"
    ):
        table = trained(sales(), {"line": Ridge(), "near": KNeighborsRegressor(99)}, test_size=0.25).groups
    assert set(table.status) == {"ok"} and table.error.str.contains("'near' failed").all()


@pytest.mark.parametrize("on_spark", [False, True])
@pytest.mark.parametrize(("labels", "average"), [([0, 1], "binary"), ([0, 1, 2], "macro")])
def test_one_definition_of_f1_holds_for_all_groups(labels, average, on_spark, spark, tmp_path):
    random = np.random.default_rng(0)
    df = sales(4).assign(
        sales=lambda d: np.where(d.store == 0, random.choice(labels, 160), random.integers(0, 2, 160))
    )
    model = trained(to_spark(spark, df, tmp_path) if on_spark else df, DecisionTreeClassifier(max_depth=2))
    for key, rows in df.groupby("store"):
        expected = metrics.f1_score(rows.sales, model.predict(rows), average=average)
        assert model.groups.train_f1[key] == pytest.approx(expected)


def test_a_function_that_reuses_one_estimator_is_measured_group_by_group():
    shared = KNeighborsRegressor(3)
    table = trained(sales(20), lambda rows: shared.fit(rows[FEATURES], rows.sales), test_size=0.25).groups
    assert_close(table.r2, trained(sales(20), KNeighborsRegressor(3), test_size=0.25).groups.r2)


def test_the_logged_median_covers_rejected_groups_as_the_report_does():
    info = sg.train(sales(9), Ridge(), group_by="store", target="sales", test_size=0.25, gate="rmse < 0.15")
    table = sg.load_model(info.model_uri).groups
    logged = {metric.key: metric.value for metric in mlflow.get_logged_model(info.model_id).metrics}
    assert logged["groups_rejected"] > 0 and logged["median_rmse"] == pytest.approx(table.rmse.median())


def test_outputs_whose_width_varies_are_found_in_training():
    df = sales(20).assign(promo=lambda d: d.promo.where(d.store != 11, d.price))
    with pytest.warns(sg.GroupsWarning, match="store=11.*Some models predict"):
        model = trained(df, lambda rows: PCA(0.95).fit(rows[FEATURES]), method="transform")
    assert model.predict(df[df.store != 11]).shape == (760, 2)


@pytest.fixture
def compiler_that_errs_on_deep_trees(monkeypatch):
    join = trees.join_trees

    def wrong(estimators):
        joined = join(estimators)
        return joined._replace(values=joined.values + (len(joined.values) > 3))

    monkeypatch.setattr(trees, "join_trees", wrong)


@pytest.mark.usefixtures("compiler_that_errs_on_deep_trees")
def test_a_mismatch_withdraws_the_compiled_form_from_every_model(tmp_path):
    df = sales(20).assign(
        sales=lambda d: d.sales.where(d.store > 2, 0)
    )  # the first trees are stumps, and right
    tree = DecisionTreeRegressor(random_state=0)
    models = fit_each(df, tree)
    for model in (trained(df, tree), saved(iter(models.items()), tmp_path / "pack")):
        assert model.groups.not_compiled.str.contains("predicted otherwise").all()
        assert_close(model.predict(df), predict_each(models, df))
    with pytest.raises(sg.GroupsError, match="only in compiled form"):
        saved(models, tmp_path / "small", scoring_only=True)


def test_a_late_mismatch_withdraws_the_fast_fit_from_earlier_models(monkeypatch):
    ridge, calls = linear._ridge, []

    def wrong_but_for_the_first_check(model, X, y, sizes):
        calls.append(len(X))
        return ridge(model, X, y * (1 if len(calls) == 1 else 1.001), sizes)

    monkeypatch.setattr(shortcut, "SAVING", 60)
    monkeypatch.setattr(linear, "_ridge", wrong_but_for_the_first_check)
    monkeypatch.setattr("mlflow_spark_groups.training.task.PIECE_BYTES", 4000)
    df = sales(80, 10)
    assert_close(trained(df, Ridge()).predict(df), predict_each(fit_each(df, Ridge()), df))
    assert len(calls) > 2
