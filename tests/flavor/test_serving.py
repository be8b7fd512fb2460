"""A pack in the rest of MLflow and Spark: serving, evaluation and streams."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, r2_score

import mlflow_spark_groups as sg
from tests.support.servers import model_server

KEYS, FEATURES = ["state", "store"], ["price", "promo"]
FOREST = RandomForestRegressor(n_estimators=3, max_depth=3, random_state=0)


@pytest.fixture
def sales():
    rng = np.random.default_rng(0)
    keys = {"state": rng.choice(["NY", "007"], 240), "store": rng.choice([7, 8, 2**53 + 1], 240)}
    rows = pd.DataFrame(keys | {"price": rng.random(240), "promo": rng.integers(0, 2, 240)})
    return rows.assign(units=rows["price"] * (rows["store"] % 5) + rows["promo"] + rng.random(240))


def own_predictions(estimator, rows, target):
    """What scikit-learn gives, fitted group by group with nothing of this package."""
    parts = [
        pd.Series(estimator.fit(own[FEATURES], own[target]).predict(own[FEATURES]), own.index)
        for _, own in rows.groupby(KEYS)
    ]
    return pd.concat(parts).sort_index()


def test_a_served_model_answers_mixed_keys_in_input_order(sales, experiment, tmp_path):
    info = sg.train(sales, FOREST, group_by=KEYS, target="units")

    def predictions(response):
        assert response.ok, response.text
        return [row["prediction"] for row in response.json()["predictions"]]

    records = sales[FEATURES + KEYS].to_dict("records")
    expected = own_predictions(FOREST, sales, "units")
    with model_server(info.model_uri, tmp_path) as post:

        def ask(records, **params):
            return post({"dataframe_records": records, "params": params})

        np.testing.assert_allclose(predictions(ask(records)), expected)

        strange = [records[0], records[0] | {"store": 2**53}, records[1]]
        refusal = ask(strange)
        assert refusal.status_code == 400
        assert f"store={2**53}" in refusal.text
        answers = np.array(predictions(ask(strange, on_unknown="null")), float)
        np.testing.assert_allclose(answers, [expected[0], np.nan, expected[1]])


def test_a_packed_bundle_is_served(sales, experiment, tmp_path):
    forest = clone(FOREST).fit(sales[FEATURES], sales["units"])
    sg.export_mleap(forest, tmp_path / "forest.zip", data=sales)
    info = sg.log_model(sg.load_mleap(tmp_path / "forest.zip"), registered_model_name="bundle")
    with model_server(f"models:/bundle/{info.registered_model_version}", tmp_path) as post:
        answer = post({"dataframe_records": sales[FEATURES].to_dict("records")}).json()
    np.testing.assert_allclose(
        pd.DataFrame(answer["predictions"]).prediction, forest.predict(sales[FEATURES])
    )


@pytest.mark.parametrize(
    ("kind", "estimator", "metric"),
    [("regressor", FOREST, r2_score), ("classifier", LogisticRegression(), accuracy_score)],
)
def test_evaluate_gives_scikit_learns_figure(sales, experiment, kind, estimator, metric):
    config = {"log_model_explainability": False}  # MLflow's SHAP step fails on pandas 3's text columns
    if kind == "classifier":
        sales["units"] = (sales["units"] > 2).astype(int)
    with mlflow.start_run():
        info = sg.train(sales, estimator, group_by=KEYS, target="units")
        result = mlflow.models.evaluate(
            info.model_uri, sales, targets="units", model_type=kind, evaluator_config=config
        )
    expected = metric(sales["units"], own_predictions(estimator, sales, "units"))
    assert result.metrics[metric.__name__] == pytest.approx(expected)


@pytest.mark.core
def test_transform_scores_each_batch_of_a_stream(sales, experiment, spark, tmp_path):
    model = sg.load_model(sg.train(sales, FOREST, group_by=KEYS, target="units").model_uri)
    (tmp_path / "in").mkdir()
    for start in (0, 120):
        sales.reset_index()[start : start + 120].to_parquet(tmp_path / "in" / f"{start}.parquet", index=False)

    source, sink = str(tmp_path / "in"), str(tmp_path / "out")
    stream = (
        spark.readStream.schema(spark.read.parquet(source).schema)
        .option("maxFilesPerTrigger", 1)
        .parquet(source)
    )
    writer = model.transform(stream).writeStream.trigger(availableNow=True)
    query = writer.start(sink, format="parquet", checkpointLocation=str(tmp_path / "checkpoint"))
    query.awaitTermination()

    assert [batch["numInputRows"] for batch in query.recentProgress] == [120, 120]
    scored = pd.read_parquet(sink).sort_values("index")
    np.testing.assert_allclose(scored["prediction"], own_predictions(FOREST, sales, "units"))
