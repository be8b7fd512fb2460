"""Parents, pooling and intervals."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

import mlflow_spark_groups as sg
from mlflow_spark_groups.errors import InputError, TrainingError
from mlflow_spark_groups.training import calibration, job, task
from tests.support.data import assert_close, to_spark, trained

pytestmark = pytest.mark.usefixtures("experiment")
X, KEY = ["a", "b", "c"], ["region", "store"]


def simulated(spread, sizes, seed=0):
    """Stores whose slopes differ by ``spread``. The seed draws the rows, and leaves the stores as they are."""
    slopes = 1 + spread * np.random.default_rng(99).normal(size=(len(sizes), 3))
    random, store = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    df = pd.DataFrame(random.normal(size=(len(store), 3)), columns=X)
    df["sales"] = (df * slopes[store]).sum(axis=1) + random.normal(size=len(df))
    df = df.assign(store=store, region=np.array(["north", "south", None], object)[store % 3])
    return df.sample(frac=1, random_state=seed, ignore_index=True)


def rmse(predicted, df):
    return np.sqrt(np.mean((predicted - df.sales) ** 2))


def by_hand(model, df, method="predict"):
    """The blend down the key, from the models themselves and the weights that the tables show."""
    weights = dict(zip(model.fallbacks.prefix, model.fallbacks.own_weight, strict=True))
    groups = model.groups.reset_index()
    own_weights, parts = dict(zip(groups.store, groups.own_weight, strict=True)), []
    for (region, store), rows in df.groupby(KEY, dropna=False):
        region = None if pd.isna(region) else region
        steps = [(model.fallback(region), weights[region,])]
        steps += [(model[region, store], own_weights[store])] if (region, store) in model else []
        answer = getattr(model.fallback(), method)(rows[X])
        for step, weight in steps:
            answer = weight * getattr(step, method)(rows[X]) + (1 - weight) * answer
        parts.append(pd.DataFrame(answer, rows.index))
    return pd.concat(parts).loc[df.index].to_numpy().squeeze()


class Witness(RegressorMixin, BaseEstimator):
    """Predicts 1 for a row that it was fitted on, and else 0."""

    def fit(self, X, y):
        self.seen_ = set(X["a"])
        return self

    def predict(self, X):
        return X["a"].isin(self.seen_).to_numpy(float)


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("pandas", {"test_size": 0.3}),
        ("pandas", {"cv": 3, "max_rows": 12}),
        ("pandas", {"cv": 2, "test_size": 3, "order_by": "day", "refit": True}),
        ("spark", {"cv": 2, "max_rows": 12}),
        ("spark", {"test_size": 3, "order_by": "day"}),
    ],
)
def test_no_parent_saw_a_held_out_row(engine, options, request, tmp_path, monkeypatch):
    df = simulated(0, np.arange(3, 63, 2))
    df = df.assign(sales=0.0, day=pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(df.index % 5, "D"))
    if engine == "spark":
        monkeypatch.setattr(job, "FALLBACK_ROWS", 40)  # so that rows are thinned before the shuffle
        df = to_spark(request.getfixturevalue("spark"), df, tmp_path)
    model = trained(df, Witness(), group_by=KEY, features=X, fallback=True, select="mae", **options)
    measured = model.groups.query("test_rows > 0")
    assert len(measured) > 25 and (measured[["mae", "parent_mae", "global_mae"]] == 0).all(axis=None)
    assert (model.fallbacks.mae.dropna() == 0).all()
    assert not sg.verify(model._uri).strays


def test_a_parent_is_measured_on_its_group_s_rows_and_a_loss_is_told():
    df = simulated(0, np.full(12, 14)).assign(day=lambda rows: rows.index)
    with pytest.warns(sg.GroupsWarning, match=r"own models do worse .* pool=True"):
        info = sg.train(
            df,
            Ridge(),
            group_by=KEY,
            target="sales",
            order_by="day",
            test_size=6,
            fallback=True,
            progress=False,
        )
    held = df.groupby("store").tail(6)
    past, groups = df.drop(held.index), sg.load_model(info.model_uri).groups.droplevel("region")
    everyone = Ridge().fit(past[X], past.sales)
    for store, rows in held.groupby("store"):
        family = past[past.store % 3 == store % 3]
        assert groups.parent_rmse[store] == pytest.approx(
            rmse(Ridge().fit(family[X], family.sales).predict(rows[X]), rows)
        )
    logged = {metric.key: metric.value for metric in mlflow.get_logged_model(info.model_id).metrics}
    assert logged["global_rmse"] == pytest.approx(rmse(everyone.predict(held[X]), held))
    assert logged["own_rmse"] > logged["parent_rmse"] and logged["groups_worse_than_parent"] > 6


@pytest.mark.parametrize("spread", [0, 0.3, 3])
def test_pooling_is_near_the_better_of_own_and_global_and_beats_both_in_between(spread):
    sizes = np.random.default_rng(0).integers(12, 60, 200)
    df, new = simulated(spread, sizes), simulated(spread, sizes, seed=1)
    model = trained(df, Ridge(), features=X, cv=4, pool=True)
    own = pd.concat(
        pd.Series(model[store].predict(rows[X]), rows.index) for store, rows in new.groupby("store")
    )
    better = min(rmse(own, new), rmse(model.fallback().predict(new[X]), new))
    assert rmse(model.predict(new), new) < better * (0.99 if spread == 0.3 else 1.02)


@pytest.mark.parametrize("estimator", [Ridge(), KNeighborsRegressor(3)])
@pytest.mark.core
def test_every_interface_gives_the_blend_and_its_interval(estimator, spark, tmp_path):
    df = simulated(0.3, np.arange(8, 44, 3))
    info = sg.train(
        df, estimator, group_by=KEY, target="sales", cv=3, pool=True, interval=0.8, progress=False
    )
    model, new = (
        sg.load_model(info.model_uri),
        simulated(0.3, np.full(15, 3), seed=1),
    )  # with three new stores
    expected, columns = by_hand(model, new), ["prediction", "prediction_lower", "prediction_upper"]
    assert model.groups.own_weight.between(0.01, 0.99).all()
    assert_close(model.predict(new), expected)
    assert_close(model.predict(new[:1]), expected[:1])
    scored = model.transform(new)
    assert_close(scored[columns].mean(axis=1), expected)
    assert (scored.prediction_upper > scored.prediction + 0.5).all()
    assert_close(mlflow.pyfunc.load_model(info.model_uri).predict(new)[columns], scored[columns])
    frame = to_spark(spark, new.reset_index(), tmp_path)
    assert_close(model.transform(frame).toPandas().sort_values("index")[columns], scored[columns])
    if isinstance(estimator, Ridge):
        udf = mlflow.pyfunc.spark_udf(spark, info.model_uri)
        found = frame.select("index", udf().alias("out")).select("index", "out.*").toPandas()
        assert_close(found.sort_values("index")[columns], scored[columns])


def test_classifiers_blend_probabilities():
    df = simulated(0.5, np.full(12, 60))
    df["sales"] = np.array(["low", "mid", "high"])[np.digitize(df.sales, [-0.7, 0.7])]
    model = trained(df, LogisticRegression(), group_by=KEY, test_size=0.3, pool=True, select="log_loss")
    expected = by_hand(model, df, "predict_proba")
    assert model.groups.own_weight.between(0.01, 0.99).all()
    assert_close(model.predict_proba(df), expected)
    assert model.predict(df).tolist() == model.classes_[expected.argmax(axis=1)].tolist()


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (LinearRegression(), {"test_size": 0.25}),
        (Ridge(), {"cv": 5, "pool": True}),
        ({alpha: Ridge(alpha) for alpha in (0.01, 1, 10)}, {"test_size": 0.25}),
    ],
)
def test_intervals_cover_new_rows_in_small_groups_too(estimator, options):
    sizes = np.tile([10, 12, 16, 30, 120], 150)
    info = sg.train(
        simulated(0.5, sizes),
        estimator,
        group_by="store",
        target="sales",
        features=X,
        interval=0.9,
        progress=False,
        **options,
    )
    scored = sg.load_model(info.model_uri).transform(simulated(0.5, np.full(len(sizes), 40), seed=1))
    is_covered = scored.sales.between(scored.prediction_lower, scored.prediction_upper)
    assert is_covered.groupby(sizes[scored.store] < 20).mean().between(0.87, 0.93).all()
    logged = {metric.key: metric.value for metric in mlflow.get_logged_model(info.model_id).metrics}
    assert 0.87 < logged["coverage"] < 0.93


def test_too_few_residuals_for_an_interval():
    with pytest.raises(TrainingError, match="at least 99 held-out rows"):
        trained(simulated(0, [20, 20]), Ridge(), features=X, test_size=5, interval=0.99)


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_retrain_keeps_the_predictions_of_the_groups_that_it_carries(is_whole):
    df, options = (
        simulated(0.3, np.full(12, 30)),
        {"group_by": KEY, "test_size": 8, "pool": True, "interval": 0.9},
    )
    first, changed = trained(df, Ridge(), **options), df.assign(sales=df.sales + (df.store == 4))
    if not is_whole:
        changed = changed.query("store == 4")
        with pytest.raises(InputError, match=r"lacks 11 of base's groups.*interval of a blend"):
            trained(changed, Ridge(), base=first, **options)
        del options["interval"]
        first = trained(df, Ridge(), **options)
    second = trained(changed, Ridge(), base=first, **options)
    others, four = df.query("store != 4"), df.query("store == 4")
    pd.testing.assert_frame_equal(second.transform(others), first.transform(others))
    assert second.groups.own_weight.tolist() == first.groups.own_weight.tolist()
    assert_close(second.predict(four), by_hand(second, four))
    assert second.transform(four).notna().drop(columns="region").all(axis=None)
    assert second.groups.pooled_rmse.isna().sum() == (0 if is_whole else 1)


def test_a_rejected_group_counts_by_the_parent_that_answers_for_it():
    df = simulated(1, np.full(12, 60))
    model = trained(df, Ridge(), features=X, test_size=20, pool=True, gate="rmse < 1.05")
    rejected = model.groups.query("status == 'rejected'")
    assert 0 < len(rejected) < 12
    assert_close(rejected.pooled_rmse, rejected.parent_rmse)


def test_a_resumed_job_gives_the_pack_of_an_unbroken_one(tmp_path, monkeypatch):
    df, options = simulated(0.3, np.full(9, 30)), {"group_by": KEY, "cv": 2, "pool": True, "interval": 0.9}
    with monkeypatch.context() as patch:
        patch.setattr(calibration, "calibrate", None)
        with pytest.raises(TypeError):
            trained(df, Ridge(), checkpoint=tmp_path / "saved", **options)
    unbroken = trained(df, Ridge(), **options)
    monkeypatch.setattr(task, "select", None)  # nothing is fitted again
    resumed = trained(df, Ridge(), checkpoint=tmp_path / "saved", **options)
    pd.testing.assert_frame_equal(resumed.groups, unbroken.groups)
    pd.testing.assert_frame_equal(resumed.transform(df), unbroken.transform(df))
