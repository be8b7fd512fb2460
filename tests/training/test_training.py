"""`train`: which rows each model sees, and what the table says."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mlflow_spark_groups as sg
from mlflow_spark_groups.engines.spark import partitioning
from mlflow_spark_groups.training import job
from tests.support.data import FEATURES, assert_close, fit_each, predict_each, sales, to_spark, trained

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment")]


class Recorder(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.rows_ = X.assign(y=y)
        return self

    def predict(self, X):
        return np.zeros(len(X))


@pytest.fixture(params=["pandas", "spark"])
def engine(request, tmp_path):
    if request.param == "pandas":
        return lambda df: df
    request.getfixturevalue("tiny_batches")
    return lambda df: to_spark(request.getfixturevalue("spark"), df, tmp_path).repartition(3)


def nothing_logged(experiment, tmp_path):
    statuses = {model.status for model in mlflow.search_logged_models(output_format="list")}
    return statuses <= {"FAILED"} and not any(path.is_file() for path in (tmp_path / "artifacts").rglob("*"))


def test_each_model_is_the_estimators_own_fit_on_its_ordered_rows(engine):
    df = sales().assign(day=lambda d: np.random.default_rng(1).permutation(len(d)))
    model = trained(engine(df), RandomForestRegressor(4), order_by="day", seed=3)
    own = fit_each(df.sort_values("day"), RandomForestRegressor(4, random_state=3))
    assert model.features == FEATURES and model.groups.rows.tolist() == [40] * 6
    assert_close(model.predict(df), predict_each(own, df))
    assert_close(model[2].feature_importances_, own[2].feature_importances_)
    rows = df[df.store == 2]
    assert model.groups.train_r2[2] == pytest.approx(own[2].score(rows[FEATURES], rows.sales))


def test_reruns_on_spark_agree_whatever_the_partitioning(spark, tmp_path):
    df = to_spark(spark, sales(), tmp_path)
    runs = [
        trained(d, Recorder(), test_size=0.25, max_rows=30) for d in (df, df.orderBy("price").repartition(5))
    ]
    for key in runs[0]:
        pd.testing.assert_frame_equal(runs[0][key].rows_, runs[1][key].rows_)


def test_groups_larger_than_a_chunk_stay_whole_and_keep_their_types(engine, monkeypatch):
    df = sales(3, 9).assign(promo=lambda d: pd.array(np.where(d.store == 0, None, 1), "Int64"))
    big = pd.DataFrame({"store": 9, "price": np.arange(60_000.0), "promo": 2, "sales": 0.0})
    source = engine(pd.concat([df, big]))
    if not isinstance(source, pd.DataFrame):
        source.sparkSession.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "7000")
    model = trained(source, Recorder())
    assert sorted(model[9].rows_.price) == big.price.tolist()
    assert model[0].rows_.promo.isna().all() and model[1].rows_.promo.dtype.kind == "i"


def test_held_out_rows_are_the_last_and_refit_uses_all():
    df = pd.concat([sales(2), sales(1, 2).assign(store=7)], ignore_index=True).assign(day=lambda d: -d.index)
    rows = df[df.store == 1].sort_values("day")
    own = Ridge().fit(rows[FEATURES][:30], rows.sales[:30])
    guess = own.predict(rows[FEATURES][30:])
    for refit, expected in ((False, own), (True, fit_each(df, Ridge())[1])):
        model = trained(df, Ridge(), order_by="day", test_size=0.25, refit=refit)
        assert_close(model[1].coef_, expected.coef_)
        assert model.groups.r2[1] == pytest.approx(metrics.r2_score(rows.sales[30:], guess))
        assert model.groups.mae[1] == pytest.approx(metrics.mean_absolute_error(rows.sales[30:], guess))
        assert model.groups.fit_rows.tolist() == [40 if refit else 30] * 2 + [2]
        assert model.groups.loc[7, ["r2", "rmse", "mae"]].isna().all()


def test_failures_and_rows_without_a_target_are_counted_and_warned_of_once(engine):
    df = sales(30, 10)
    df.loc[df.store == 3, "price"] = np.inf
    df.loc[(df.store == 4) | (df.index == df.index[df.store == 5][0]), "sales"] = np.nan
    with pytest.warns(sg.GroupsWarning) as caught:
        model = trained(engine(df), Ridge())
    (message,) = (str(w.message) for w in caught if w.category is sg.GroupsWarning)
    assert "11 rows have no target" in message and "2 of 30 groups failed" in message and "store=3" in message
    table = model.groups
    assert table.index[table.status == "failed"].tolist() == [3, 4] and "infinity" in table.error[3]
    assert table.unlabelled_rows[[4, 5]].tolist() == [10, 1] and len(model) == 28 and 3 not in model
    with pytest.raises(KeyError, match="store=3 has no model: it failed in training"):
        model[3]


def test_too_many_failures_stop_the_job_early_and_leave_nothing(engine, experiment, tmp_path):
    df = sales(3000, 2).assign(promo="text")
    with pytest.raises(sg.GroupsError, match=r"(?s)gave up.*max_failed.*could not convert") as caught:
        trained(engine(df), Ridge(), registered_model_name="never", fallback=True)
    assert "\tat " not in str(caught.value) and nothing_logged(experiment, tmp_path)
    assert not mlflow.search_registered_models(filter_string="name = 'never'")


@pytest.mark.filterwarnings("ignore")
def test_failures_among_the_first_keys_do_not_stop_the_job(engine):
    df = sales(1200, 3)
    df.loc[df.store < 100, "price"] = np.nan
    assert len(trained(engine(df), Ridge())) == 1100


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (Ridge(alpha=-1), {}, "'alpha' parameter"),
        (Ridge, {}, "Pass an instance"),
        ("ridge", {}, "no fit method"),
        (Ridge(), {"target": "Sales"}, "no column 'Sales'.*Did you mean 'sales'"),
        (Ridge(), {"features": ["price", "price"]}, "twice"),
        (Ridge(), {"features": ["sales"]}, "is the target"),
        (
            make_pipeline(make_column_transformer((StandardScaler(), ["cost"])), Ridge()),
            {},
            "picks the column 'cost'",
        ),
        (Ridge(), {"test_size": 1.5}, "test_size is 1.5"),
        (Ridge(), {"gate": "r2 > 0.5"}, "Pass a target and test_size"),
        (Ridge(), {"gate": "accuracy > 0.5", "test_size": 0.2}, "Compare one of r2"),
        ({"a": Ridge(), "b": LogisticRegression()}, {"test_size": 0.2}, "mix classifiers and regressors"),
        (KNeighborsRegressor(), {"weight": "promo"}, "takes no sample weights"),
        (Ridge(), {"on_unknown": "skip"}, "'error' or 'null'"),
        (Ridge(), {"registered_name": "x"}, "no argument 'registered_name'.*mean 'registered_model_name'"),
        (Ridge(), {"tset_size": 0.2}, "Did you mean 'test_size'"),
        (LogisticRegression(), {"method": "decision_function"}, "^method is 'decision_function'"),
        (Ridge(), {"method": "predict_proba"}, "predict_proba"),
    ],
)
def test_a_mistake_names_its_cause_and_leaves_nothing(estimator, options, message, experiment, tmp_path):
    with pytest.raises(sg.GroupsError, match=message):
        trained(sales(), estimator, **options)
    assert nothing_logged(experiment, tmp_path)


def test_an_empty_frame_and_a_doubled_column_are_refused(engine):
    with pytest.raises(sg.GroupsError, match="no rows"):
        trained(engine(sales().iloc[:0]), Ridge())
    df, doubled = engine(sales()), ["store", "price", "price", "sales"]
    with pytest.raises(sg.GroupsError, match="2 columns named 'price'"):
        trained(df[doubled], Ridge())


def test_gate_and_fallbacks(engine, monkeypatch):
    df = sales(6, 40).assign(region=lambda d: np.where(d.store < 3, "north", None))
    df.loc[df.store == 1, "sales"] = np.random.default_rng(0).normal(size=40)
    df = pd.concat([df, df[:1].assign(store=8, region="north")], ignore_index=True)
    options = {"group_by": ["region", "store"], "test_size": 0.25, "refit": True}
    model = trained(engine(df), Ridge(), gate="r2 > 0.75", fallback=True, **options)
    rejected = model.groups[model.groups.status == "rejected"]
    assert rejected.index.tolist() == [("north", 1), ("north", 8)] and "r2 is nan" in rejected.error.iloc[1]
    new = pd.DataFrame(
        {"region": ["north", "north", None, "south"], "store": [0, 1, 99, 0], "price": 1.0, "promo": 2.0}
    )
    parts = (df[df.store == 0], df[df.region == "north"], df[df.region.isna()], df)
    scored = model.transform(engine(new.assign(row=range(4))))
    scored = (scored if isinstance(scored, pd.DataFrame) else scored.toPandas()).sort_values("row")
    assert scored.model_level.tolist() == [2, 1, 1, 0]
    assert_close(
        scored.prediction, [Ridge().fit(p[FEATURES], p.sales).predict(new[FEATURES])[0] for p in parts]
    )
    assert model.fallbacks.prefix.tolist() == [(), (None,), ("north",)]
    assert_close(model.fallback().coef_, Ridge().fit(df[FEATURES], df.sales).coef_)


def test_no_group_passes_the_gate(experiment, tmp_path):
    with pytest.raises(sg.GroupsError, match="No group passed the gate"):
        trained(sales(), Ridge(), gate="rmse < 0", test_size=0.2, fallback=True)
    assert nothing_logged(experiment, tmp_path)


def test_fallbacks_fit_on_a_bounded_fair_sample(engine, monkeypatch):
    monkeypatch.setattr(job, "FALLBACK_ROWS", 100)
    df = sales(5, 500).assign(price=0.0, promo=lambda d: d.index % 2.0, sales=0.0)  # few distinct rows
    model = trained(engine(df), Recorder(), fallback=True)
    assert model.fallbacks[["rows", "fit_rows", "sampled"]].to_numpy().tolist() == [[2500, 100, True]]
    assert 0.3 < model.fallback().rows_.promo.mean() < 0.7 and not model.groups.sampled.any()


def test_a_group_that_is_too_large_is_refused_by_name_or_sampled(engine, monkeypatch):
    monkeypatch.setenv("MLFLOW_SPARK_GROUPS_GROUP_MB", "1")
    source = engine(pd.concat([sales(), sales(1, 70_000).assign(store=9)]))
    if not isinstance(source, pd.DataFrame):
        source.sparkSession.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "7000")
    with pytest.raises(sg.GroupsError, match="store=9: The group is too large.*max_rows"):
        trained(source, Recorder())
    model = trained(source, Recorder(), max_rows=500)
    assert model.groups.loc[9, ["rows", "fit_rows", "sampled"]].tolist() == [70_000, 500, True]
    assert model[9].rows_.price.nunique() == 500


def test_tasks_are_balanced_by_group_size(spark):
    from pyspark.sql import functions as F

    df = spark.range(4000).select(
        F.when(F.col("id") < 3000, F.col("id") % 3).otherwise(F.col("id")).alias("k")
    )
    deal, total = partitioning.balance(df, [F.col("k")])
    loads = [row["count"] for row in deal(df).groupBy(F.spark_partition_id()).count().collect()]
    assert total == 4000 and len(loads) == 4 and max(loads) < 1020


def test_each_group_keeps_its_best_candidate():
    df = sales(4, 60)
    df.loc[df.store == 2, "sales"] = 5.0
    search = GridSearchCV(Ridge(), {"alpha": [0.01, 100]}, cv=2)
    model = trained(
        df, {"mean": DummyRegressor(), "ridge": search, "broken": KNeighborsRegressor(99)}, test_size=0.3
    )
    assert model.groups.candidate.tolist() == ["ridge", "ridge", "mean", "ridge"]
    assert model.groups.params[0] == '{"alpha": 0.01}' and model.groups.not_compiled.isna().tolist() == [
        1,
        1,
        0,
        1,
    ]
    assert_close(model.predict(df), predict_each(model, df))


def test_weights_and_several_targets(engine):
    df = sales().assign(w=lambda d: 1 + d.index % 3, returns=lambda d: d.price * 2)
    model = trained(
        engine(df),
        make_pipeline(StandardScaler(), LinearRegression()),
        target=["sales", "returns"],
        weight="w",
    )
    rows = df[df.store == 4]
    own = make_pipeline(StandardScaler(), LinearRegression())
    own.fit(rows[FEATURES], rows[["sales", "returns"]], linearregression__sample_weight=rows.w)
    assert_close(model.predict(rows), own.predict(rows[FEATURES]))
    assert model.groups.train_r2[4] == pytest.approx(
        own.score(rows[FEATURES], rows[["sales", "returns"]], rows.w)
    )


def test_tracking_calls_do_not_grow_with_groups_and_autologging_is_silent(monkeypatch):
    store, calls = type(mlflow.MlflowClient()._tracking_client.store), []

    def counted(method):
        return lambda *arguments, **named: calls.append(method) or method(*arguments, **named)

    for name in (name for name in dir(store) if name[0] != "_" and callable(getattr(store, name))):
        if name.startswith(("log_", "create_", "get_", "set_", "update_", "finalize_", "search_")):
            monkeypatch.setattr(store, name, counted(getattr(store, name)))
    mlflow.sklearn.autolog()
    try:
        counts = []
        for stores in (10, 10, 2000):
            calls.clear()
            info = sg.train(sales(stores, 5), Ridge(), group_by="store", target="sales")
            counts.append(len(calls))
    finally:
        mlflow.sklearn.autolog(disable=True)
    assert counts[1] == counts[2] > 0 and len(mlflow.search_runs()) == 3 and mlflow.active_run() is None
    logged = {metric.key: metric.value for metric in mlflow.get_logged_model(info.model_id).metrics}
    assert logged["groups_ok"] == 2000
    assert logged["median_train_r2"] == pytest.approx(sg.load_model(info.model_uri).groups.train_r2.median())


def test_an_ordered_category_gives_its_own_order():
    months = pd.Categorical(["Mar", "Jan", "Feb", "Apr"], ["Jan", "Feb", "Mar", "Apr"], ordered=True)
    model = trained(sales(1, 4).assign(month=months, sales=[3.0, 1, 2, 4]), Recorder(), order_by="month")
    assert model[0].rows_.y.tolist() == [1, 2, 3, 4]
