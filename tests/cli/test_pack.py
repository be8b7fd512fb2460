"""The pack command."""

import json

import joblib
import numpy as np
import pytest

from tests.cli.commands import expected, table, train

pytestmark = pytest.mark.usefixtures("experiment")


def test_export_then_pack(cli, sales):
    cli("export", train(cli)["model_uri"], "folder")
    rows = sales.query("store == '007'")
    np.testing.assert_allclose(
        joblib.load("folder/007.joblib").predict(rows[["price"]]), expected(sales)[::3]
    )
    uri = json.loads(cli("pack", "folder", "--pattern", "{store}.joblib", "--json"))["model_uri"]
    np.testing.assert_allclose(table(cli("predict", uri, "sales.csv"))["prediction"], expected(sales))
