"""The snippets of the README and the guides run, and their links lead somewhere."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import joblib
import mlflow
import numpy as np
import pytest
from pyspark.sql import functions as F
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge

import mlflow_spark_groups as sg
from tests.support.data import FEATURES, sales, to_spark

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def snippets_of(page):
    """Without those that need the forecasting libraries, which tests/forecasting runs."""
    snippets = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [text for text in snippets if page.name != "forecasting.md" and "statsforecast" not in text]


@pytest.mark.parametrize("page", list(filter(snippets_of, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("docs", f"{tmp_path}/artifacts"))
    rows = sales().assign(region=lambda d: d.store // 3)
    df = to_spark(spark, rows, tmp_path)
    names = {"spark": spark, "df": df, "new": df.drop("sales")}
    if page.name != "README.md":  # which brings its own imports
        names |= {"sg": sg, "mlflow": mlflow, "F": F, "np": np, "nn": pytest.importorskip("torch").nn}
        names |= {"Ridge": Ridge, "RandomForestRegressor": RandomForestRegressor, "test": rows, "pdf": rows}
        names["model"] = RandomForestRegressor(5, random_state=0).fit(rows[FEATURES], rows.sales)
        options = {"features": FEATURES, "registered_model_name": "sales"}
        names["info"] = sg.train(rows, Ridge(), group_by="store", target="sales", **options)
        (tmp_path / "bucket" / "models").mkdir(parents=True)
        joblib.dump(names["model"], tmp_path / "bucket" / "models" / "1_rf.joblib")
    for snippet in snippets_of(page):  # buckets become folders
        exec(re.sub(r"(gs|s3)://", f"file://{tmp_path}/", snippet), names)
    assert np.isfinite(sg.load_model(names["info"].model_uri).predict(rows)).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                anchor
            )


def test_the_scripts_name_java_when_it_is_missing(tmp_path):
    done = subprocess.run(
        ["env", f"JAVA_HOME={tmp_path}", REPOSITORY / "scripts/quickstart"], capture_output=True, text=True
    )
    assert done.returncode == 1 and "Install a JDK" in done.stderr


def test_importing_the_package_loads_nothing_heavy():
    source = "import sys, mlflow_spark_groups; print(*{'mlflow', 'pandas', 'pyspark'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True).strip() == ""


def test_type_checkers_see_every_public_name():
    tree = ast.parse(Path(sg.__file__).read_text())
    declared = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname}
    assert declared == set(sg.__all__)
