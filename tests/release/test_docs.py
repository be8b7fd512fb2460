"""The snippets of the README and the guides run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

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


@pytest.mark.parametrize("page", ["README.md", "docs/training.md", "docs/scoring.md", "docs/pytorch.md"])
def test_snippets_run(page, spark, experiment, tmp_path):
    rows = sales().assign(region=lambda d: d.store // 3)
    df = to_spark(spark, rows, tmp_path)
    names = {"spark": spark, "df": df, "new": df.drop("sales")}
    if page != "README.md":  # which brings its own imports
        names |= {
            "sg": sg,
            "mlflow": mlflow,
            "F": F,
            "np": np,
            "nn": pytest.importorskip("torch").nn,
            "Ridge": Ridge,
            "RandomForestRegressor": RandomForestRegressor,
        }
        names["info"] = sg.train(rows, Ridge(), group_by="store", target="sales", features=FEATURES)
    snippets = re.findall(r"```python\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    for snippet in snippets:
        exec(snippet, names)
    assert snippets and np.isfinite(sg.load_model(names["info"].model_uri).predict(rows)).all()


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
