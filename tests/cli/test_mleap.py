"""The mleap command."""

import json
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest

import mlflow_spark_groups as sg

pytestmark = pytest.mark.usefixtures("experiment")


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
