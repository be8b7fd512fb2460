"""The gate, the upload, packs of bundles, and the example."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, root_mean_squared_error

import mlflow_spark_groups as sg
from examples import mleap_export
from mlflow_spark_groups.storage.store import Store
from tests.mleap.cases import NUMBERS, assert_same, rows, to_spark

ADVERTISING = Path(__file__).parents[3] / "shared" / "data" / "Advertising.csv"
RECORDED = Path(__file__).with_name("recorded")


@pytest.fixture
def ridge():
    return Ridge().fit(rows()[NUMBERS], rows().y)


@pytest.mark.parametrize("place", ["folder", "file", "s3", "gs"])
def test_a_missed_gate_leaves_the_earlier_bundle_as_it_was(request, tmp_path, ridge, place):
    if place in ("s3", "gs"):
        folder = f"{place}://{request.getfixturevalue('s3_bucket' if place == 's3' else 'gcs_bucket')}"
    else:
        folder = tmp_path.as_uri() if place == "file" else str(tmp_path)
    uri, frame = f"{folder}/model.zip", rows(seed=1)
    sg.export_mleap(ridge, uri, data=frame, target="y", gate="r2 > 0.5")
    earlier = Store(folder).get("model.zip")

    worse = Ridge(alpha=1e6).fit(frame[NUMBERS], frame.y)
    figure = f"{worse.score(frame[NUMBERS], frame.y):.4g}"
    with pytest.raises(sg.GroupsError, match=f"missed the gate r2 > 0.5: r2 is {figure}"):
        sg.export_mleap(worse, uri, data=frame, target="y", gate="r2 > 0.5")
    assert Store(folder).list() == {"model.zip": len(earlier)}
    assert Store(folder).get("model.zip") == earlier
    assert_same(sg.load_mleap(uri).predict(frame), ridge.predict(frame[NUMBERS]))


def test_metrics_reach_the_active_run_even_when_the_gate_is_missed(experiment, tmp_path, ridge):
    frame = rows(seed=1).assign(y=lambda own: own.y.mask(own.index < 10))
    with mlflow.start_run() as run, pytest.warns(sg.GroupsWarning, match="10 rows have no target"):  # noqa: SIM117
        with pytest.raises(sg.GroupsError, match="missed the gate"):
            sg.export_mleap(ridge, tmp_path / "a.zip", data=frame, target="y", gate="rmse < 0.1")
    logged, known = mlflow.get_run(run.info.run_id).data.metrics, frame[10:]
    assert logged["r2"] == pytest.approx(r2_score(known.y, ridge.predict(known[NUMBERS])))
    assert logged["rmse"] == pytest.approx(root_mean_squared_error(known.y, ridge.predict(known[NUMBERS])))


def test_a_bundle_that_predicts_otherwise_is_not_uploaded(tmp_path, ridge, monkeypatch):
    predict = Ridge.predict
    monkeypatch.setattr(Ridge, "predict", lambda self, frame: predict(self, frame).clip(0))
    wrong = (predict(ridge, rows()[NUMBERS]) < 0).sum()
    with pytest.raises(sg.GroupsError, match=f"disagree on {wrong} of 300 rows"):
        sg.export_mleap(ridge, tmp_path / "a.zip", data=rows())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("a.bundle", {}, r"named \*.zip"),
        ("a.zip", {"gate": "r2 > 0.5"}, "Pass target"),
        ("a.zip", {"gate": "accuracy > 0.5", "target": "y"}, "not a condition on this model's metrics"),
        ("a.zip", {"target": "Y"}, "Did you mean 'y'"),
        ("a.zip", {"target": "word"}, "Name the column that the model predicts"),
        ("a.zip", {"data": rows().head(0)}, "no rows"),
        ("a.zip", {"data": np.zeros((2, 3))}, "DataFrame"),
    ],
)
def test_mistakes_in_the_call_are_named(tmp_path, ridge, name, options, reason):
    with pytest.raises(sg.GroupsError, match=reason):
        sg.export_mleap(ridge, tmp_path / name, **{"data": rows()} | options)
    assert not list(tmp_path.iterdir())


def test_a_pack_exports_all_its_groups_or_none(tmp_path):
    frame, folder = rows(), tmp_path / "bundles"
    models = {town: LogisticRegression().fit(own[NUMBERS], own.word) for town, own in frame.groupby("town")}
    sg.save_model(models, tmp_path / "pack", group_by="town")
    pack = sg.load_model(tmp_path / "pack")
    spoilt = frame.assign(word=frame.word.mask(frame.town == "Lima", "low"))
    with pytest.raises(sg.GroupsError, match="Group 'Lima' missed the gate"):
        sg.export_mleap(pack, folder, data=spoilt, target="word", gate="accuracy > 0.6")
    with pytest.raises(sg.GroupsError, match="no rows for 1 groups, such as 'Lima'"):
        sg.export_mleap(pack, folder, data=frame[frame.town != "Lima"])
    assert not folder.exists()

    files = sg.export_mleap(pack, folder, data=frame, target="word", gate="accuracy > 0.6")
    assert {path.name for path in folder.iterdir()} == {*files.values(), "_keys.parquet"}
    for town, model in models.items():
        assert_same(sg.load_mleap(folder / files[town]).predict(frame), model.predict(frame[NUMBERS]))
    with pytest.raises(sg.GroupsError, match="not empty"):
        sg.export_mleap(pack, folder, data=frame)


def test_a_packed_bundle_is_registered_and_scored_on_spark_without_pickles(
    spark, experiment, tmp_path, monkeypatch
):
    frame = pd.read_parquet(RECORDED / "tree.parquet")
    sg.log_model(sg.load_mleap(RECORDED / "tree.zip"), registered_model_name="tree")
    uri, df = "models:/tree/1", to_spark(spark, frame)
    score = mlflow.pyfunc.spark_udf(spark, uri)
    scored = df.select("expected", score(F.struct(*NUMBERS, "town")).alias("prediction")).toPandas()
    assert_same(scored.prediction, scored.expected)

    df.write.parquet(str(tmp_path / "in"))
    stream = sg.load_model(uri).transform(spark.readStream.schema(df.schema).parquet(str(tmp_path / "in")))
    stream.writeStream.format("memory").queryName("bundle").trigger(
        availableNow=True
    ).start().awaitTermination()
    streamed = spark.table("bundle").toPandas()
    assert len(streamed) == len(frame)
    assert_same(streamed.prediction, streamed.expected)

    monkeypatch.setenv("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "false")
    assert_same(sg.load_model(uri)[()].predict(frame), frame.expected)


@pytest.mark.skipif(not ADVERTISING.exists(), reason="Advertising.csv is absent")
def test_the_example_uploads_only_a_good_forest(spark, s3_bucket, capsys):
    model, test = mleap_export.fit(spark, pd.read_csv(ADVERTISING, usecols=[*mleap_export.FEATURES, "Sales"]))
    store, uri = Store(f"s3://{s3_bucket}"), f"s3://{s3_bucket}/sales.zip"
    with pytest.raises(sg.GroupsError, match=r"missed the gate r2 > 0.999: r2 is 0\.[789]"):
        mleap_export.export(model, test, uri, "r2 > 0.999")
    assert not store.list()

    mleap_export.export(model, test, uri, "r2 > 0.75")
    assert list(store.list()) == ["sales.zip"]
    expected = [row.prediction for row in model.transform(to_spark(spark, test)).collect()]
    assert_same(sg.load_mleap(uri).predict(test), expected)
    assert f"R2 is {r2_score(test.Sales, expected):.3f}" in capsys.readouterr().out
