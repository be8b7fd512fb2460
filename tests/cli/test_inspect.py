"""The inspect command."""

import json
from pathlib import Path

import pandas as pd
import pytest

from tests.cli.commands import table, train

pytestmark = pytest.mark.usefixtures("experiment")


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
