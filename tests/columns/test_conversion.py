"""Values that do not fit the trained type, arrays, zones and the case of names."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVR
from xgboost import XGBRegressor

import mlflow_spark_groups as sg
from tests.support.data import assert_close, saved, to_spark, trained
from tests.support.recording import Recording

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment")]


def as_text():
    return make_pipeline(
        FunctionTransformer(lambda X: X.map(repr)), OneHotEncoder(handle_unknown="ignore"), LinearRegression()
    )


def test_a_row_that_does_not_fit_an_integer_changes_no_other_row():
    df = pd.DataFrame({"store": 1, "code": np.int8([1, 2, 3]), "sales": [10.0, 20, 60]})
    model = trained(df, as_text())
    for odd in (np.nan, 2.5, 300):
        new = pd.DataFrame({"store": 1, "code": [3, odd, 1]})
        assert_close(model.predict(new), [60, model[1].predict(new[["code"]][1:2])[0], 10])


def test_a_model_that_was_fitted_on_floats_beside_a_null_always_gets_floats(spark):
    rows = [(1, 1, 10.0), (1, 2, 20.0), (2, 1, 30.0), (2, 2, 40.0), (2, None, 50.0)]
    model = trained(spark.createDataFrame(rows, "store int, code int, sales double"), as_text())
    new = pd.DataFrame({"store": [1, 2], "code": 2})
    for pack in (model, sg.load_model(sg.log_model(dict(model), group_by="store").model_uri)):
        assert_close(pack.predict(new), [20, 40])


def test_integers_that_a_float_has_blurred_are_refused():
    model = trained(pd.DataFrame({"store": 1, "id": [2**60, 2**60 + 1], "sales": [1.0, 2]}), Recording())
    with pytest.raises(sg.GroupsError, match="'id' came as floats.*Int64"):
        model.predict(pd.DataFrame({"store": 1, "id": [2**60 + 1, None]}))


def test_an_unseen_category_keeps_the_codes_and_has_no_place_in_an_order():
    codes = make_pipeline(FunctionTransformer(lambda X: X["size"].cat.codes.to_frame()), LinearRegression())
    df = pd.DataFrame({"store": 1, "size": pd.Categorical(list("SML"), list("SML")), "sales": [0.0, 1, 2]})
    new = pd.DataFrame({"store": 1, "size": ["L", "A", "S"]})
    assert_close(trained(df, codes).predict(new), [2, 3, 0])
    with pytest.raises(sg.GroupsError, match="'A', which has no place"):
        trained(df.assign(size=df["size"].cat.as_ordered()), codes).predict(new)


def test_bins_of_pandas_cut_are_categories_too():
    df = pd.DataFrame({"store": 1, "bin": pd.cut([1, 5, 9], [0, 3, 6, 9]), "sales": [3.0, 1, 2]})
    model = trained(df, Recording())
    assert (
        model.predict(df[::-1]).tolist() == model.predict(df[::-1].astype({"bin": str})).tolist() == [2, 1, 3]
    )


@pytest.mark.parametrize(
    ("values", "given", "message"),
    [
        (["007", "7"], 7, "holds 7, but was trained as text"),
        (pd.Categorical(["007", "7"]), 7, "holds 7, but was trained as text"),
        ([1.5, 2.5], "1.5", "holds text, such as '1.5'"),
        (pd.date_range("2024", periods=2).date, pd.Timestamp("2024-01-01 09:00"), "was trained as dates"),
        (pd.date_range("2024", periods=2), "01/02/2024", "Write them as 2024-01-31"),
        (pd.date_range("2024", periods=2, tz="UTC"), pd.Timestamp("2024-01-01"), "without a time zone"),
    ],
)
def test_a_value_of_another_type_is_refused(values, given, message):
    model = trained(pd.DataFrame({"store": 1, "x": values, "sales": [1.0, 2]}), Recording())
    with pytest.raises(sg.GroupsError, match=message):
        model.predict(pd.DataFrame({"store": [1], "x": [given]}))


def test_a_packed_encoder_gets_nulls_as_it_was_fitted_on_them(spark, tmp_path):
    new = spark.createDataFrame([(1, None), (1, "xmas")], "store int, holiday string")
    for name, null in (("none", None), ("nan", np.nan)):
        X = pd.DataFrame({"holiday": pd.Series([null, "easter", "xmas"], dtype=object)})
        fitted = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LinearRegression()).fit(
            X, [10.0, 50, 90]
        )
        model = saved({1: fitted}, tmp_path / name)
        assert_close([row.prediction for row in model.transform(new).collect()], [10, 90])
        strange = pd.DataFrame({"store": [1, 9], "holiday": pd.Series([None, None], dtype=object)})
        assert_close(model.predict(strange, on_unknown="null"), [10, np.nan])


def test_the_example_gives_the_names_that_lightgbm_rewrote(tmp_path):
    df = pd.DataFrame({"store": 1, "unit price": np.arange(60.0)})
    fitted = LGBMRegressor(n_estimators=3, verbose=-1).fit(df[["unit price"]], df["unit price"])
    model = saved({1: fitted}, tmp_path / "pack", input_example=df.head())
    assert_close(model.predict(df), fitted.predict(df[["unit price"]]))


@pytest.mark.parametrize(
    "estimator",
    [
        Ridge(),
        SVR(),
        XGBRegressor(n_estimators=3),
        make_pipeline(make_column_transformer((StandardScaler(), ["vector", "price"])), Ridge()),
    ],
    ids=["compiled", "pickled", "booster", "by name"],
)
def test_an_estimator_gets_a_vector_as_columns(estimator, spark):
    X = np.random.default_rng(0).normal(size=(30, 4)).round(2)
    X[::2, 1] = 0
    y = X @ [1, 2, 3, 4]
    vectors = [Vectors.dense(x[:3]) if x[1] else Vectors.sparse(3, {0: x[0], 2: x[2]}) for x in X]
    rows = [(1, i, vectors[i], float(X[i, 3]), float(y[i])) for i in range(30)]
    df = spark.createDataFrame(rows, ["store", "row", "vector", "price", "sales"]).coalesce(1)
    uri = sg.train(df, estimator, group_by="store", target="sales", order_by="row").model_uri
    oracle = make_pipeline(StandardScaler(), Ridge()) if hasattr(estimator, "steps") else estimator
    expected, model = oracle.fit(X, y).predict(X), sg.load_model(uri)
    by_udf = df.withColumn(
        "prediction", mlflow.pyfunc.spark_udf(spark, uri)(F.struct("store", "vector", "price"))
    )
    for scored in (model.transform(df).toPandas(), by_udf.toPandas(), model.transform(df.toPandas())):
        assert_close(scored.sort_values("row").prediction, expected, 1e-5)
    with pytest.raises(sg.GroupsError, match="arrays of 3 values, but one has 2"):
        model.predict(pd.DataFrame({"store": [1], "vector": [[1, 2]], "price": 1.0}))


def test_a_step_of_the_users_gets_the_arrays_and_a_matrix_model_packs(tmp_path, spark):
    X = np.random.default_rng(0).normal(size=(20, 3))
    df = pd.DataFrame({"store": 1, "vector": list(X), "sales": X @ [1, 2, 3]})
    fitted = Ridge().fit(X, df.sales)
    stacking = trained(df, make_pipeline(FunctionTransformer(lambda rows: np.stack(rows["vector"])), Ridge()))
    packed = saved({1: fitted}, tmp_path / "pack", features=["vector"], input_example=df.head(2))
    for model in (stacking, packed):
        assert_close(model.transform(to_spark(spark, df, tmp_path)).toPandas().prediction, fitted.predict(X))


@pytest.mark.parametrize("zone", ["GMT+8", "UTC-03:30", "+5", "PST", "IST"])
def test_models_see_the_hour_that_spark_shows_in_any_of_javas_zones(zone, spark):
    spark.conf.set("spark.sql.session.timeZone", zone)
    try:
        df = spark.range(4).selectExpr("1 store", "timestamp_seconds(id * 9000000) at")
        df = df.withColumn("sales", F.hour("at") * 60.0 + F.minute("at"))
        options = {"predict": lambda _, rows: rows["at"].dt.hour * 60.0 + rows["at"].dt.minute}
        uri = sg.train(df, len, group_by="store", target="sales", **options).model_uri
        expected = [row.sales for row in df.orderBy("at").collect()]
    finally:
        spark.conf.unset("spark.sql.session.timeZone")
    by_udf = df.withColumn("prediction", mlflow.pyfunc.spark_udf(spark, uri)(F.struct("store", "at")))
    for scored in (sg.load_model(uri).transform(df), by_udf):  # in another session zone
        assert [row.prediction for row in scored.orderBy("at").collect()] == expected


def test_names_follow_sparks_case_rule(spark):
    df = spark.range(8).selectExpr("id % 2 STORE", "double(id) Price", "id * 2D SALES")
    uri = sg.train(df, LinearRegression(), group_by="store", target="sales").model_uri
    model, new = sg.load_model(uri), df.toDF("Store", "PRICE", "sales")
    assert model.features == ["Price"]  # the target is not among them
    by_udf = new.withColumn("prediction", mlflow.pyfunc.spark_udf(spark, uri)(F.struct("Store", "PRICE")))
    for scored in (model.transform(new).toPandas(), by_udf.toPandas()):
        assert_close(scored.prediction, scored.sales)
    spark.conf.set("spark.sql.caseSensitive", "true")
    try:
        with pytest.raises(sg.GroupsError, match="no column 'store'"):
            model.transform(new)
    finally:
        spark.conf.unset("spark.sql.caseSensitive")


@pytest.mark.parametrize(
    "values",
    [
        pd.period_range("2024-09", periods=3, freq="M"),
        pd.to_timedelta([1, 90, 3000], "min").as_unit("us"),
        pd.date_range("2024", periods=3, freq="5h").time,
    ],
)
def test_periods_durations_and_times_of_day_are_restored_from_text(values):
    df = pd.DataFrame({"store": 1, "x": values, "sales": [1.0, 2, 3]})
    model = trained(df[::-1], Recording(), features=["x"], order_by="x")
    assert model[1].rows_.x.tolist() == df.x.tolist()
    assert model.predict(df).tolist() == model.predict(df.astype({"x": str})).tolist() == [1, 2, 3]
