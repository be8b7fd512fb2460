"""The train command."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import mlflow_spark_groups as sg
from mlflow_spark_groups.training import isolation
from tests.cli.commands import ROLES, expected, table, train

pytestmark = pytest.mark.usefixtures("experiment")


@pytest.mark.core
def test_train_register_and_predict(cli, sales):
    result = train(cli, "--register", "cli-sales")
    assert (result["groups"]["ok"], result["compiled"], result["registered_version"]) == (3, 3, 1)
    scored = table(cli("predict", "models:/cli-sales/1", "sales.csv"))
    pd.testing.assert_frame_equal(scored.drop(columns="prediction"), sales)
    np.testing.assert_allclose(scored["prediction"], expected(sales))

    # Alone in its file, "7" looks like a number; the pack says that it is text.
    sales.query("store == '7'").to_csv("seven.csv", index=False, sep=";", decimal=",")
    cli("predict", result["model_uri"], "seven.csv", "--output", "out/seven.parquet")
    np.testing.assert_allclose(pd.read_parquet("out/seven.parquet")["prediction"], expected(sales)[1::3])

    sales.query("store == '7'").assign(units=1.0).to_csv("seven.csv", index=False)
    again = train(cli, "--base", result["model_uri"], data="seven.csv")
    origins = sg.load_model(again["model_uri"]).groups["origin"].to_dict()
    assert origins == {"007": "carried", "7": "fitted", "NA": "carried"}


def test_a_pipeline_from_a_local_module_takes_text(cli, sales, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("shop_models.py").write_text(
        "from sklearn import linear_model, pipeline, preprocessing\n"
        "by_code = pipeline.make_pipeline(preprocessing.OneHotEncoder(), linear_model.Ridge())\n"
    )
    sales["price"] = ["01", "1"] * 18
    sales.to_csv("sales.csv", index=False)
    uri = train(cli, estimator="shop_models.by_code")["model_uri"]
    scored = table(cli("predict", uri, "sales.csv"))
    answers = expected(sales, sys.modules["shop_models"].by_code)
    np.testing.assert_allclose(scored["prediction"], answers)

    # Without a "01" beside it, "1" looks like a number; the pack says that it is text.
    sales[1::2].to_csv("ones.csv", index=False)
    np.testing.assert_allclose(table(cli("predict", uri, "ones.csv"))["prediction"], answers[1::2])
    again = train(cli, "--base", uri, "--allow-fewer-rows", data="ones.csv", estimator="shop_models.by_code")
    assert sg.load_model(again["model_uri"])["7"][0].categories_[0].tolist() == ["1"]
    del sys.modules["shop_models"]


def test_candidates_gate_and_fallback(cli, sales):
    options = ("--estimator", "DummyRegressor", "--test-size", 0.25, "--gate", "r2 > 0.5", "--fallback")
    result = train(cli, *options)
    assert result["fallbacks"] == 1
    assert set(sg.load_model(result["model_uri"]).groups["candidate"]) == {"Ridge(alpha=2)"}


@pytest.mark.core
@pytest.mark.parametrize(
    ("data", "estimator"),
    [("sales.csv", []), ("sales.parquet", []), ("sales.csv", ["--estimator", "xgboost.XGBRegressor"])],
)
def test_text_and_empty_cells_need_no_pipeline(cli, sales, data, estimator):
    shelf = np.resize(np.array(["top", "low", "low", None], object), len(sales))
    sales = sales.assign(shelf=shelf, staff=pd.array([1, 1, 1, 1, 1, 1, 1, 1, None] * 4, "Int64"))
    sales.loc[::7, "price"] = None
    sales["units"] = np.where(shelf == "top", 100.0, 0.0)
    sales.to_csv("sales.csv", index=False)
    sales.to_parquet("sales.parquet")
    result = json.loads(cli("train", data, *ROLES, *estimator, "--json"))
    assert result["compiled"] == 3
    scored = table(cli("predict", result["model_uri"], "sales.csv"))
    assert ((scored["prediction"] > 50) == (shelf == "top")).all()
    sales.assign(shelf="new").to_csv("new.csv", index=False)
    assert table(cli("predict", result["model_uri"], "new.csv"))["prediction"].between(-1, 101).all()


def test_dates_are_not_taken_for_categories(cli, sales):
    sales.assign(day=pd.date_range("2024-01-01", periods=len(sales))).to_csv("sales.csv", index=False)
    assert "'2024-01-01' in column 'day'" in cli("train", "sales.csv", *ROLES, exit_code=1)


def test_a_transformer_needs_no_target_and_names_its_columns(cli, sales):
    uri = json.loads(
        cli("train", "sales.csv", "--group-by", "store", "--estimator", "MinMaxScaler", "--json")
    )
    scored = table(cli("predict", uri["model_uri"], "sales.csv"))
    for name in ("price", "units"):
        scaled = sales.groupby("store")[name].transform(lambda x: (x - x.min()) / (x.max() - x.min()))
        np.testing.assert_allclose(scored[f"prediction_{name}"], scaled, atol=1e-9)


@pytest.mark.parametrize(
    ("stores", "options", "processes"), [(3, [], 1), (60, [], 2), (60, ["--n-jobs", 1], 1)], ids=str
)
def test_every_core_fits_unless_the_file_is_small(cli, stores, options, processes, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    isolation.end_spares()
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(stores * 5, 2)), columns=["price", "units"])
    (rows := rows.assign(store=rows.index % stores)).to_csv("sales.csv", index=False)
    before = set(psutil.Process().children())
    model = sg.load_model(train(cli, *options)["model_uri"])
    assert bool(set(psutil.Process().children()) - before) == (processes > 1)
    isolation.end_spares()
    np.testing.assert_allclose(model.predict(rows), expected(rows))
