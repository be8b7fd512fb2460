"""The predict command."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import mlflow_spark_groups as sg
from mlflow_spark_groups.storage.store import Store
from tests.cli.commands import ROLES, expected, table, train

pytestmark = pytest.mark.usefixtures("experiment")


def test_unknown_keys_and_text_that_looks_like_a_formula(cli, sales):
    uri = train(cli)["model_uri"]
    Path("new.csv").write_text("store,price,@note\n=1+1,-2.5,+A1\n")
    assert "store='=1+1'" in cli("predict", uri, "new.csv", "-o", "out.csv", exit_code=1)
    assert not Path("out.csv").exists()
    (row,) = table(cli("predict", uri, "new.csv", "--on-unknown", "null")).to_dict("records")
    assert row == {"store": "'=1+1", "price": -2.5, "'@note": "'+A1", "prediction": ""}


def test_large_integer_keys_beside_a_null(cli, sales):
    sales["store"] = [str(2**53), str(2**53 + 1), ""] * 12
    sales.to_csv("sales.csv", index=False)
    result = train(cli)
    assert result["key_types"] == ["int64"]
    np.testing.assert_allclose(
        table(cli("predict", result["model_uri"], "sales.csv"))["prediction"], expected(sales)
    )


def test_probabilities_get_a_column_per_class(cli, sales):
    sales["units"] = np.where(sales["price"] > 5, "few", "many")
    sales.to_csv("sales.csv", index=False)
    uri = train(cli, estimator="LogisticRegression")["model_uri"]
    scored = table(cli("predict", uri, "sales.csv", "--method", "predict_proba"))
    np.testing.assert_allclose(
        scored[["prediction_few", "prediction_many"]], expected(sales, LogisticRegression(), "predict_proba")
    )
    labels = table(cli("predict", uri, "sales.csv"))["prediction"]
    assert labels.tolist() == expected(sales, LogisticRegression()).tolist()


@pytest.mark.parametrize("codes", [["1", "007"], [1, 7], pd.interval_range(0, 2)], ids=str)
def test_categories_in_a_csv_reach_the_model_as_in_training(cli, sales, codes):
    sales["price"] = pd.Categorical.from_codes([0, 1] * 18, codes)
    sales["units"] += 100 * sales["price"].cat.codes.astype(int)
    fit, predict = lambda rows: rows["units"].mean(), lambda mean, rows: mean + rows["price"].cat.codes
    uri = sg.train(sales, fit, predict=predict, group_by="store", target="units").model_uri
    answers = sales.groupby("store")["units"].transform("mean") + sales["price"].cat.codes
    for start in (0, 1):  # each file holds one category
        sales[start::2].to_csv("one.csv", index=False)
        np.testing.assert_allclose(table(cli("predict", uri, "one.csv"))["prediction"], answers[start::2])


def test_a_csv_in_another_encoding(cli, sales):
    sales["store"] = sales["store"].replace("NA", "Zürich")
    sales.to_csv("sales.csv", index=False, encoding="cp1252")
    assert "--encoding" in cli("train", "sales.csv", *ROLES, exit_code=1)
    uri = train(cli, "--encoding", "cp1252")["model_uri"]
    sales.to_csv("sales.csv", index=False, encoding="utf-16", sep=":")
    scored = table(cli("predict", uri, "sales.csv", "--encoding", "utf-16", "--delimiter", ":"))
    assert scored["store"].tolist() == sales["store"].tolist()
    np.testing.assert_allclose(scored["prediction"], expected(sales))


def test_files_in_a_bucket(cli, sales, s3_bucket):
    store = Store(f"s3://{s3_bucket}/data")
    store.put("sales.csv", Path("sales.csv"))
    for number, part in enumerate((sales[:10], sales[10:])):
        store.put(f"parts/{number}.parquet", part.to_parquet(index=False))
    uri = train(cli, data=f"{store}/parts/")["model_uri"]
    cli("predict", uri, f"{store}/sales.csv", "-o", f"{store}/scored.csv")
    np.testing.assert_allclose(table(store.get("scored.csv").decode())["prediction"], expected(sales))


def test_a_packed_pipeline_gets_the_text_that_it_encodes(cli, sales):
    sales["price"] = ["007", "1"] * 18
    pipeline = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge())
    models = {
        key: clone(pipeline).fit(rows[["price"]], rows["units"]) for key, rows in sales.groupby("store")
    }
    sg.save_model(models, "pack", group_by="store")
    sales[1::2].to_csv("ones.csv", index=False)
    scored = table(cli("predict", "pack", "ones.csv"))
    np.testing.assert_allclose(scored["prediction"], expected(sales, pipeline)[1::2])


def test_a_refused_row_gets_an_empty_prediction(cli, sales):
    uri = train(cli)["model_uri"]
    sales.assign(price=sales["price"].mask(sales.index == 4)).to_csv("new.csv", index=False)
    assert "null" in cli("predict", uri, "new.csv", exit_code=1)
    scored = table(cli("predict", uri, "new.csv", "--on-error", "null"))["prediction"]
    assert scored[4] == ""
    np.testing.assert_allclose(scored.drop(4).astype(float), np.delete(np.asarray(expected(sales)), 4))
