"""What `evaluate` and `compare` log to an active run."""

import re

import mlflow
import pytest
from sklearn.linear_model import Ridge

import mlflow_spark_groups as sg
from mlflow_spark_groups.report.evaluation import LISTED
from tests.support.data import fit_each, predict_each, sales, saved

pytestmark = [
    pytest.mark.usefixtures("experiment"),
    pytest.mark.filterwarnings("ignore::mlflow_spark_groups.GroupsWarning"),
]
KEY = "<script>{}</script>".format


def pack(rows, alpha, path):
    return saved({KEY(key): model for key, model in fit_each(rows, Ridge(alpha)).items()}, path)


def tables(run, name):
    """The page, and the first column of each of its tables."""
    html = mlflow.artifacts.load_text(f"{run.info.artifact_uri}/{name}")
    assert "<script>" not in html
    found = (re.findall(r"<tr><td>&lt;script&gt;(\d+)", table) for table in html.split("<table>")[1:])
    return html, [list(map(int, keys)) for keys in found]


def test_each_evaluation_logs_its_figures_and_a_page_that_ranks_by_share_of_the_error(tmp_path):
    old, rows = sales(30, 10), sales(31, 10, seed=1).iloc[:-40]
    model, new = pack(old, 5, tmp_path / "pack"), rows.assign(store=rows.store.map(KEY), w=1 + rows.store % 4)
    sg.evaluate(model, new, target="sales")
    assert mlflow.search_runs().empty
    with mlflow.start_run() as run:
        results = [sg.evaluate(model, new, target="sales", weight=weight) for weight in (None, "w")]
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "eval_rmse")
    assert [(point.step, point.value) for point in history] == [
        (i, r.overall["rmse"]) for i, r in enumerate(results)
    ]

    known = rows.query("store < 30")
    squares = (predict_each(fit_each(old, Ridge(5)), known) - known.sales) ** 2
    for name, weights in (("evaluation.html", 1), ("evaluation-1.html", new.w)):
        html, (worst, unanswered) = tables(run, name)
        assert worst == (squares * weights).groupby(known.store).sum().nlargest(LISTED).index.tolist()
        assert unanswered == [30] and f"{LISTED} of 30 groups" in html


def test_a_comparison_says_who_wins_where(tmp_path):
    rows = sales(3)
    old, new = (
        pack(rows.query("store < 2"), 100, tmp_path / "old"),
        pack(rows.query("store > 0"), 1, tmp_path / "new"),
    )
    with mlflow.start_run() as run:
        result = sg.compare(old, new, rows.assign(store=rows.store.map(KEY)), metric="mae", target="sales")
    logged = mlflow.get_run(run.info.run_id).data.metrics
    assert (logged["challenger_mae"], logged["compare_improved"]) == (result.overall["challenger"], 2)
    html, listed = tables(run, "comparison.html")
    assert listed == [[1, 2], [0], [0, 2]] and "Overall the challenger is better" in html
