"""The link to a logged model. tests/report/test_mlflow_ui.py follows it."""

import mlflow
import pytest
from mlflow.entities import LoggedModel

from mlflow_spark_groups.flavor.link import show_link

MODEL = LoggedModel("3", "m-1", "sales", "", 0, 0)


@pytest.mark.parametrize(
    ("server", "variables", "end"),
    [
        ("https://me:secret@127.0.0.1:5/mlflow/", {}, ""),
        ("https://127.0.0.1:5/mlflow", {"MLFLOW_WORKSPACE": "team-a"}, "&workspace=team-a"),
        ("https://127.0.0.1:5", {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}, None),
        ("sqlite:///mlflow.db", {}, None),
    ],
)
def test_a_link_is_shown_for_a_server_and_holds_no_password(server, variables, end, monkeypatch, capsys):
    monkeypatch.setattr(mlflow, "get_tracking_uri", lambda: server)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    show_link(MODEL)
    url = "https://127.0.0.1:5/mlflow/#/experiments/3/models/m-1/artifacts?workflowType=machine_learning"
    assert capsys.readouterr().out == ("" if end is None else f"View report.html of sales at: {url}{end}\n")
