"""Each command, against scikit-learn called directly."""

import io
import json
import subprocess
import sys
from pathlib import Path

import joblib
import mlflow
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.linear_model import LogisticRegression, Ridge

import mlflow_spark_groups as sg
from mlflow_spark_groups.cli import main
from mlflow_spark_groups.storage.store import Store

pytestmark = pytest.mark.usefixtures("experiment")
ROLES = ("--group-by", "store", "--target", "units")


def train(cli, *options, data="sales.csv", estimator="Ridge(alpha=2)"):
    return json.loads(cli("train", data, *ROLES, "--estimator", estimator, "--json", *options))


def table(text):
    return pd.read_csv(io.StringIO(text), dtype={"store": str}, keep_default_na=False)


def expected(sales, estimator=None, method="predict"):
    estimator, parts = estimator or Ridge(alpha=2), []
    for _, rows in sales.groupby("store"):
        values = getattr(estimator.fit(rows[["price"]], rows["units"]), method)(rows[["price"]])
        parts.append(pd.DataFrame(values, rows.index))
    return pd.concat(parts).sort_index().squeeze()


def test_help_has_examples_and_imports_nothing_heavy(cli):
    for name in main.commands:
        assert f"mlflow-spark-groups {name} " in cli(name, "--help").partition("Example")[2]
    script = "import sys, mlflow_spark_groups.cli; print({'mlflow', 'numpy', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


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


def test_inspect_tells_what_failed_and_what_did_not_compile(cli, sales):
    pd.concat([sales, sales.head(1).assign(store="one\x1b[2J")]).to_csv("sales.csv", index=False)
    uri = train(cli, "--max-failed", 0.5, estimator="KNeighborsRegressor(n_neighbors=3)")["model_uri"]
    summary = json.loads(cli("inspect", uri, "--json", "--groups", "groups.csv"))
    assert (summary["groups"], summary["compiled"]) == ({"ok": 3, "rejected": 0, "failed": 1}, 0)
    ((reason, count),) = summary["not_compiled"].items()
    assert "KNeighborsRegressor" in reason and count == 3
    assert "n_neighbors" in summary["failures"][0]["error"]
    assert table(Path("groups.csv").read_text())["rows"].tolist() == [12, 12, 12, 1]
    printed = cli("inspect", uri)
    assert "0 of 3 models" in printed and reason in printed and r"one\x1b[2J" in printed


def test_candidates_gate_and_fallback(cli, sales):
    options = ("--estimator", "DummyRegressor", "--test-size", 0.25, "--gate", "r2 > 0.5", "--fallback")
    result = train(cli, *options)
    assert result["fallbacks"] == 1
    assert set(sg.load_model(result["model_uri"]).groups["candidate"]) == {"Ridge(alpha=2)"}


def test_verify_finds_a_changed_byte(cli, sales, tmp_path):
    uri = train(cli)["model_uri"]
    assert json.loads(cli("verify", uri, "--json"))["ok"]
    (shard,) = tmp_path.glob("artifacts/**/shards/*.parquet")
    shard.write_bytes(b"X" + shard.read_bytes()[1:])
    result = CliRunner().invoke(main, ["verify", uri])
    assert result.exit_code == 1 and shard.name in result.stdout


def test_export_then_pack(cli, sales):
    cli("export", train(cli)["model_uri"], "folder")
    rows = sales.query("store == '007'")
    np.testing.assert_allclose(
        joblib.load("folder/007.joblib").predict(rows[["price"]]), expected(sales)[::3]
    )
    uri = json.loads(cli("pack", "folder", "--pattern", "{store}.joblib", "--json"))["model_uri"]
    np.testing.assert_allclose(table(cli("predict", uri, "sales.csv"))["prediction"], expected(sales))


def test_export_to_mleap(cli, sales):
    command = (
        "export",
        train(cli)["model_uri"],
        "out",
        "--format=mleap",
        "--data=sales.csv",
        "--target=units",
    )
    assert "r2" in cli(*command, "--gate", "r2 > 1", exit_code=1)
    assert not list(Path().glob("out/*"))
    cli(*command, "--gate", "r2 > 0.5")
    answers = [sg.load_mleap(path).predict(sales[:1])[0] for path in Path("out").glob("*.zip")]
    assert len(answers) == 3 and pytest.approx(expected(sales)[0]) in answers


def test_files_in_a_bucket(cli, sales, s3_bucket):
    store = Store(f"s3://{s3_bucket}/data")
    store.put("sales.csv", Path("sales.csv"))
    for number, part in enumerate((sales[:10], sales[10:])):
        store.put(f"parts/{number}.parquet", part.to_parquet(index=False))
    uri = train(cli, data=f"{store}/parts/")["model_uri"]
    cli("predict", uri, f"{store}/sales.csv", "-o", f"{store}/scored.csv")
    np.testing.assert_allclose(table(store.get("scored.csv").decode())["prediction"], expected(sales))


@pytest.mark.core
@pytest.mark.parametrize("data", ["sales.csv", "sales.parquet"])
def test_train_on_spark(cli, sales, spark, data):
    sales.to_parquet("sales.parquet", index=False)
    model = sg.load_model(train(cli, "--spark", data=data)["model_uri"])
    np.testing.assert_allclose(model.predict(sales), expected(sales))


def test_spark_reads_every_column_of_a_folder_or_refuses(cli, sales, spark):
    Path("parts").mkdir()
    sales[:18].to_parquet("parts/0.parquet", index=False)
    sales[18:].assign(promo=1.0).to_parquet("parts/1.parquet", index=False)
    assert train(cli, "--spark", data="parts", estimator="DummyRegressor")["features"] == ["price", "promo"]
    sales[:18].astype({"price": "float32"}).to_parquet("parts/0.parquet", index=False)
    message = cli("train", "parts", *ROLES, "--spark", exit_code=1)
    assert "price: FLOAT" in message and "price: DOUBLE" in message and "leave out --spark" in message


def test_spark_orders_the_weeks_in_folder_names_as_numbers(cli, sales, spark):
    sales["week"] = np.repeat(np.arange(1, 13), 3)
    sales.to_parquet("weeks", partition_cols=["week"], index=False)
    options = ("--spark", "--order-by", "week", "--test-size", 0.25)
    model = sg.load_model(train(cli, *options, data="weeks")["model_uri"])
    np.testing.assert_allclose(model.predict(sales[:27]), expected(sales[:27]))


def test_mleap_uploads_only_past_the_gate(cli, sales, spark):
    sales.query("store == '7'").pipe(lambda rows: pd.concat([rows] * 5)).to_csv("sales.csv", index=False)
    command = (
        "mleap",
        "sales.csv",
        "sales.zip",
        "--target=units",
        "--features=price",
        "--trees=3",
        "--folds=2",
    )
    assert "r2" in cli(*command, "--gate", "r2 > 0.99999", exit_code=1)
    assert not Path("sales.zip").exists()
    result = json.loads(cli(*command, "--json"))
    first = pd.DataFrame(result["first_rows"])
    np.testing.assert_allclose(sg.load_mleap("sales.zip").predict(first), first["prediction"])
    assert mlflow.last_active_run().data.metrics["r2"] == result["metrics"]["r2"] > 0.75


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "absent.csv", *ROLES), "There is no file or folder"),
        (("train", "sales.csv", *ROLES, "--estimator", "Rigde"), "Cannot find the estimator 'Rigde'"),
        (("train", "sales.csv", *ROLES, "--estimator", "Ridge(alfa=1)"), "alfa"),
        (("train", "sales.csv", *ROLES, "--estimator", "Ridge(alpha=open('x'))"), "name=literal"),
        (("train", "sales.csv", *ROLES, "--estimator", "os.getcwd()"), "has no fit method"),
        (("train", "sales.csv", *ROLES, "--gate", "r2 > 0"), "test_size"),
        (("inspect", "models:/absent/1"), "absent"),
        (("predict", "model", "sales.csv", "-o", "out.xlsx"), ".csv or .parquet"),
    ],
)
def test_an_error_is_one_message(cli, sales, arguments, message):
    (line,) = cli(*arguments, exit_code=1).splitlines()
    assert line.startswith("Error: ") and message in line
