"""Spark ML models as bundles and in packs, against Spark's own transform and MLeap's JVM runtime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.classification import DecisionTreeClassifier
from pyspark.ml.feature import Imputer, PolynomialExpansion, StringIndexer, VectorAssembler, VectorSizeHint
from pyspark.ml.regression import LinearRegression

import mlflow_spark_groups as sg
from mlflow_spark_groups.frameworks.sparkml import FRAMEWORK
from tests.mleap import cases
from tests.mleap.cases import NUMBERS, assert_same, rows, to_spark

CORE = ("forest_classifier", "forest", "imputer", "logistic")
NAMES = [
    *CORE,
    "linear",
    "one_hot",
    "softmax",
    "tree",
    "tree_classifier",
    "boosted",
    "boosted_classifier",
    "binary_softmax",
]


def assembler(names=NUMBERS, output="features", **options):
    return VectorAssembler(inputCols=names, outputCol=output, **options)


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=[pytest.mark.core] * (n in CORE)) for n in NAMES]
)
def exported(request, spark, tmp_path_factory):
    model, frame = cases.fit_spark(spark, request.param)
    path = tmp_path_factory.mktemp("bundle") / "model.zip"
    sg.export_mleap(model, path, data=to_spark(spark, frame.head(9)))
    return model, path, frame


def test_the_loaded_bundle_predicts_what_spark_does(exported):
    _, path, frame = exported
    cases.assert_scores_like_spark(sg.load_mleap(path), frame)


def test_the_jvm_runtime_predicts_what_spark_does(runtime, exported):
    _, path, frame = exported
    inputs = frame[[*NUMBERS, "town", "size"]]
    name = "prediction" if frame.expected.dtype == float else "label"
    assert_same(runtime.score(path, inputs, name)[name], frame.expected)
    if "p0" in frame:
        assert_same(
            np.stack(runtime.score(path, inputs, "probability").probability), frame.filter(regex=r"^p\d")
        )


def test_a_pack_predicts_what_spark_does(exported, tmp_path):
    model, _, frame = exported
    features = ["size", "town", "c", "b", "a"]
    example = rows().head(3)[features].assign(store=7)
    sg.save_model({7: model}, tmp_path / "pack", group_by="store", features=features, input_example=example)
    pack = sg.load_model(tmp_path / "pack")
    cases.assert_scores_like_spark(pack, frame.assign(store=7))
    cases.assert_scores_like_spark(pack[7], frame)


@pytest.fixture(scope="module")
def vectors(spark):
    frame = rows().assign(v=lambda own: own[NUMBERS].values.tolist())
    return frame[["v", "size"]], assembler(output="v").transform(to_spark(spark, rows())).select(
        "v", "size", "y"
    )


def test_a_ready_made_vector_column_is_an_input(vectors, tmp_path):
    frame, df = vectors
    model = LinearRegression(featuresCol="v", labelCol="y").fit(df)
    expected = [row.prediction for row in model.transform(df).collect()]
    sg.export_mleap(model, tmp_path / "a.zip", data=frame)
    bundle = sg.load_mleap(tmp_path / "a.zip")
    assert bundle.columns == {"v": 3}
    assert_same(bundle.predict(df.toPandas()), expected)
    sg.save_model(bundle, tmp_path / "pack")
    assert_same(sg.load_model(tmp_path / "pack").predict(frame), expected)
    with pytest.raises(sg.GroupsError, match="list of 3 numbers"):
        bundle.predict(pd.DataFrame({"v": [[1.0, 2.0]]}))


def test_an_assembled_vector_takes_its_length_from_data_or_a_hint(vectors, tmp_path):
    frame, df = vectors
    model = Pipeline(stages=[assembler(["size", "v"]), LinearRegression(labelCol="y")]).fit(df)
    expected = [row.prediction for row in model.transform(df).collect()]
    sg.export_mleap(model, tmp_path / "a.zip", data=df)
    assert_same(sg.load_mleap(tmp_path / "a.zip").predict(frame), expected)
    with pytest.raises(sg.GroupsError, match="expects 4 values in 'features', and gets 2"):
        sg.save_model(model, tmp_path / "pack")
    model.stages.insert(0, VectorSizeHint(inputCol="v", size=3))
    sg.save_model(model, tmp_path / "pack")
    assert_same(sg.load_model(tmp_path / "pack").predict(frame), expected)


def imputing(spark, kind, handle_invalid="error", **options):
    df = spark.createDataFrame([(1, 1.0), (2, 2.0), (None, 5.0), (8, 7.0)], "n int, y double")
    df = df.withColumn("n", df.n.cast(kind))
    stages = [
        Imputer(inputCol="n", outputCol="m", **options),
        assembler(["m"], handleInvalid=handle_invalid),
        LinearRegression(labelCol="y"),
    ]
    model = Pipeline(stages=stages).fit(df)
    return model, df, [row.prediction for row in model.transform(df).collect()]


IMPUTED = pd.DataFrame({"n": [1, 2, np.nan, 8]})


@pytest.mark.parametrize("kind", ["int", "float", "double", "decimal(5,1)"])
def test_a_column_is_imputed_with_a_value_of_its_type(spark, tmp_path, kind):
    model, df, expected = imputing(spark, kind)
    sg.export_mleap(model, tmp_path / "a.zip", data=df)
    assert_same(sg.load_mleap(tmp_path / "a.zip").predict(IMPUTED), expected)
    sg.save_model(FRAMEWORK.for_example(model, df.dropna().toPandas()), tmp_path / "pack")
    assert_same(sg.load_model(tmp_path / "pack").predict(IMPUTED), expected)


def test_an_imputer_needs_an_example_only_where_the_type_matters(spark):
    model, df, _ = imputing(spark, "int")
    for example in (None, df.toPandas()):  # the null makes floats of the integers
        with pytest.raises(sg.GroupsError, match="'n' with 3.66.*or with 3 if.*Pass input_example"):
            FRAMEWORK.for_example(model, example)
    model, _, expected = imputing(spark, "int", strategy="median")
    assert_same(FRAMEWORK.for_example(model, None).predict(IMPUTED), expected)


def test_a_missing_value_is_refused_where_spark_tells_nan_from_null(spark):
    model, df, expected = imputing(spark, "double", "keep", missingValue=2.0)
    assert np.isnan(model.transform(spark.createDataFrame([(np.nan,)], "n double")).first().prediction)
    bundle = FRAMEWORK.for_example(model, df.dropna().toPandas())
    assert_same(bundle.predict(IMPUTED.fillna(2.0)), expected)
    with pytest.raises(sg.GroupsError, match="1 of 4 rows"):
        bundle.predict(IMPUTED)


def test_indexed_labels_are_measured_and_skipped_rows_are_counted(spark, tmp_path):
    stages = [
        StringIndexer(inputCol="word", outputCol="label"),
        assembler(handleInvalid="skip"),
        DecisionTreeClassifier(),
    ]
    model = Pipeline(stages=stages).fit(to_spark(spark, rows()))
    frame = rows(holes=True)
    with pytest.warns(sg.GroupsWarning, match=f"skips {len(frame) - len(frame.dropna())} of 300 rows"):
        scores = sg.export_mleap(model, tmp_path / "a.zip", data=frame, target="word")
    scored = model.transform(to_spark(spark, frame)).select("label", "prediction").toPandas()
    assert scores["accuracy"] == pytest.approx((scored.label == scored.prediction).mean())

    sg.save_model(model, tmp_path / "pack")
    with pytest.raises(sg.GroupsError, match="missing"):
        sg.load_model(tmp_path / "pack").predict(frame)


@pytest.mark.core
def test_another_stage_needs_the_jars_and_cannot_be_packed(spark, tmp_path):
    expansion = PolynomialExpansion(inputCol="raw", outputCol="features")
    model = Pipeline(stages=[assembler(output="raw"), expansion, LinearRegression(labelCol="y")])
    model = model.fit(df := to_spark(spark, rows()))
    scala = "2.12" if spark.version.startswith("3.") else "2.13"
    with pytest.raises(sg.GroupsError, match=f"PolynomialExpansion.*ml.combust.mleap:mleap-spark_{scala}:"):
        sg.export_mleap(model, tmp_path / "a.zip", data=df)
    with pytest.raises(sg.GroupsError, match="PolynomialExpansion has no compiled form"):
        sg.save_model(model, tmp_path / "pack")
    assert not (tmp_path / "a.zip").exists()


@pytest.mark.slow
def test_with_the_jars_another_stage_goes_through_mleaps_serializer(runtime, tmp_path):
    command = [sys.executable, "-m", "tests.mleap.with_jars", str(tmp_path), "--pca"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    frame = pd.read_parquet(tmp_path / "pca.parquet")
    assert_same(runtime.score(tmp_path / "pca.zip", frame[NUMBERS], "prediction").prediction, frame.expected)
    assert frame.accuracy[0] == pytest.approx((frame.expected == frame.high).mean())
    with pytest.raises(sg.GroupsError, match="the op 'pca'"):
        sg.load_mleap(tmp_path / "pca.zip")
