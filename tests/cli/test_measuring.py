"""The commands evaluate and compare, and the options of train that measure."""

import json
import subprocess
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.projects.utils import load_project
from sklearn import metrics as oracle
from sklearn.linear_model import Ridge

import mlflow_spark_groups as sg
from tests.cli.commands import expected, table, train

pytestmark = pytest.mark.usefixtures("experiment")


def test_evaluate_prints_logs_and_writes_every_group(cli, sales):
    uri, errors = train(cli)["model_uri"], abs(expected(sales) - sales["units"])
    sales.assign(w=sales.index).to_csv("new.csv", index=False, sep=";", decimal=",")
    options = ("--metrics", "wape,bias", "--weight", "w", "--groups", "groups.csv", "--json")
    result = json.loads(cli("evaluate", uri, "new.csv", *options))
    assert result["overall"]["wape"] == pytest.approx(errors @ sales.index / (sales["units"] @ sales.index))
    assert mlflow.get_run(result["run_id"]).data.metrics["eval_wape"] == result["overall"]["wape"]
    assert table(Path("groups.csv").read_text())["store"].tolist() == ["007", "7", "NA"]

    sales[:1].to_csv("one.csv", index=False)
    assert json.loads(cli("evaluate", uri, "one.csv", "--json"))["overall"]["r2"] is None
    assert f"{errors.mean():.4g}" in cli("evaluate", uri, "sales.csv")
    assert ".csv or .parquet" in cli("evaluate", uri, "sales.csv", "--groups", "out.xlsx", exit_code=1)


def test_labels_that_look_like_numbers_are_read_as_the_pack_has_them(cli, sales):
    sales["units"] = np.where(sales["price"] > 5, "01", "1")
    sales.to_csv("sales.csv", index=False)
    uri = train(cli, estimator="DecisionTreeClassifier")["model_uri"]
    sales.query("units == '1'").to_csv("ones.csv", index=False)
    assert json.loads(cli("evaluate", uri, "ones.csv", "--json"))["overall"]["accuracy"] == 1


def test_compare_on_spark_lists_the_improved_keys(cli, sales, spark):
    old, new = (train(cli, estimator=f"Ridge(alpha={alpha})")["model_uri"] for alpha in (9, 2))
    sales.to_parquet("sales.parquet", index=False)
    options = ("--spark", "--metric", "mae", "--groups", "groups.parquet", "--json")
    result = json.loads(cli("compare", old, new, "sales.parquet", *options))
    assert result["improved"] == ["007", "7", "NA"]
    errors = abs(expected(sales, Ridge(alpha=9)) - sales["units"]).groupby(sales["store"]).mean()
    np.testing.assert_allclose(pd.read_parquet("groups.parquet")["champion"], errors)


def test_the_commands_in_mlproject(cli, sales, tmp_path):
    uri, root = train(cli)["model_uri"], Path(__file__).parents[2]
    error = oracle.mean_absolute_error(sales["units"], expected(sales))
    for entry_point, parameters, logged in (
        ("evaluate", {"model": uri}, "eval_mae"),
        ("compare", {"champion": uri, "challenger": uri, "metric": "mae"}, "challenger_mae"),
    ):
        parameters |= {"data": tmp_path / "sales.csv"}
        command = load_project(root).get_entry_point(entry_point).compute_command(parameters, None)
        run_id = subprocess.check_output(command, shell=True, cwd=root, text=True).split()[-1]
        assert mlflow.get_run(run_id).data.metrics[logged] == pytest.approx(error)


def test_train_pools_and_predict_writes_the_intervals(cli, sales):
    options = ("--order-by", "week", "--test-size", 2, "--cv", 3, "--metrics", "bias", "--select", "wape")
    sales = sales.assign(week=sales.index // 3)
    sales.to_csv("sales.csv", index=False)
    uri = train(cli, *options, "--pool", "--interval", 0.8)["model_uri"]
    model = sg.load_model(uri)
    assert model.groups["test_rows"].tolist() == [6] * 3
    assert model.groups[["bias", "wape", "own_weight"]].notna().all(axis=None)
    columns = ["prediction", "prediction_lower", "prediction_upper"]
    scored = table(cli("predict", uri, "sales.csv"))
    np.testing.assert_allclose(scored[columns], model.transform(sales)[columns])

    overall = json.loads(cli("evaluate", uri, "sales.csv", "--json"))["overall"]
    covered = scored["units"].between(scored["prediction_lower"], scored["prediction_upper"])
    assert overall["coverage"] == pytest.approx(covered.mean())
    assert json.loads(cli("compare", uri, uri, "sales.csv", "--json"))["metric"] == "wape"
