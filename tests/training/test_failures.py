"""One group cannot end the job, and its record says what happened."""

import os
import signal
import sys
import time
import warnings

import psutil
import pytest
import sklearn
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV

import mlflow_spark_groups as sg
from mlflow_spark_groups.engines.spark.progress import task_progress
from mlflow_spark_groups.errors import InputError, TrainingError
from tests.support.data import assert_close, fit_each, predict_each, sales, to_spark, trained

pytestmark = pytest.mark.usefixtures("experiment")


def feature_step(rows):
    return {0: 1}[rows.store.iloc[0]]


def ending(ways):
    """A fit function that ends badly for the stores in ``ways``."""

    def fit(rows):
        ways.get(rows.store.iloc[0], lambda: None)()
        return Ridge().fit(rows.drop(columns=["store", "sales"]), rows.sales)

    return fit


def assert_the_others_are_right(model, df, failed):
    assert model.groups.index[model.groups.status == "failed"].tolist() == failed
    others = df[~df.store.isin(failed)]
    assert_close(model.predict(others), predict_each(fit_each(others, Ridge()), others))


@pytest.mark.core
def test_crashes_fail_only_their_groups_in_local_mode(spark, tmp_path):
    df = sales(30)
    ways = {3: lambda: os.kill(os.getpid(), signal.SIGKILL), 11: lambda: signal.raise_signal(signal.SIGSEGV)}
    with pytest.warns(sg.GroupsWarning, match="store=3: .* memory"):
        model = trained(to_spark(spark, df, tmp_path), ending(ways | {20: sys.exit}))
    assert_the_others_are_right(model, df, [3, 11, 20])
    assert "Segmentation" in model.groups.error[11] and "in fit" in model.groups.traceback[11]
    assert model.groups.error[20].startswith("SystemExit")


def test_a_timeout_ends_a_fit_that_never_returns_to_python():
    df, before = sales(10), set(psutil.Process().children())
    with pytest.warns(sg.GroupsWarning, match="store=4: TimeoutError.* timeout=2"):
        model = trained(df, ending({4: lambda: sum(range(10**15))}), timeout=2)
    assert_the_others_are_right(model, df, [4])
    assert "in fit" in model.groups.traceback[4] and set(psutil.Process().children()) <= before


def test_a_timeout_that_is_kept_changes_nothing(spark, tmp_path):
    df = to_spark(spark, rows := sales(12), tmp_path)
    options = {"test_size": 0.2, "fallback": True}
    limited, free = trained(df, Ridge(), timeout=60, **options), trained(df, Ridge(), **options)
    assert_close(limited.predict(rows), free.predict(rows))
    assert_close(limited.groups.rmse, free.groups.rmse)


@pytest.mark.parametrize(
    "option", [{"timeout": 0}, {"timeout": "5s"}, {"checkpoint": True}, {"checkpoint": __file__}]
)
def test_bad_options_are_named(option):
    with pytest.raises(InputError, match=f"^{next(iter(option))} is"):
        trained(sales(2), Ridge(), **option)


def test_a_timeout_keeps_the_arguments_and_settings_of_the_process(monkeypatch):
    def fit(rows):
        if rows.store.iloc[0] == 1:
            warnings.warn("not converged", ConvergenceWarning, stacklevel=1)
        return sys.argv[1], sklearn.get_config()["transform_output"]

    monkeypatch.setattr(sys, "argv", ["job.py", "0.5"])
    with sklearn.config_context(transform_output="pandas"), warnings.catch_warnings():
        warnings.simplefilter("error", ConvergenceWarning)
        model = trained(sales(2), fit, predict=lambda _, rows: rows.price, timeout=60, max_failed=1)
    assert model[0] == ("0.5", "pandas") and model.groups.status.tolist() == ["ok", "failed"]


def test_groups_with_one_cause_share_a_traceback():
    with pytest.warns(sg.GroupsWarning):
        groups = trained(sales(4), feature_step, predict=lambda _, rows: rows.price, max_failed=1).groups
    assert groups.error.nunique() == 3 and groups.traceback.nunique() == 1
    assert "in feature_step" in groups.traceback[1] and groups.traceback.isna()[0]


def test_the_error_chains_the_cause_and_keeps_the_end_of_its_message():
    def fit(rows):
        return GridSearchCV(Ridge(), {"alpha": [1, 2]}, cv=2).fit(rows[["price"]] * float("inf"), rows.sales)

    with pytest.raises(TrainingError, match="contains infinity") as caught:
        trained(sales(3), fit)
    assert "fits failed" in str(caught.value.__cause__) and "max_failed" not in str(caught.value)


def test_on_spark_the_error_shows_the_traceback(spark, tmp_path):
    with pytest.raises(TrainingError, match=r"(?s)raise max_failed.*in feature_step"):
        trained(to_spark(spark, sales(4), tmp_path), feature_step, predict=lambda _, rows: rows.price)


def test_progress_counts_groups(spark, tmp_path, capsys):
    for df in (sales(7), to_spark(spark, sales(7), tmp_path)):
        sg.train(df, Ridge(), group_by="store", target="sales")
        assert "left, 7 groups done" in capsys.readouterr().err


def test_progress_moves_before_any_task_ends(spark, capsys):
    with task_progress(spark, "Fitting", 100) as reporter:
        reporter.send(0, 3, 40)
        shown, deadline = "", time.monotonic() + 30
        while "40%" not in shown and time.monotonic() < deadline:
            time.sleep(0.1)
            shown += capsys.readouterr().err
    assert "40%" in shown and "3 groups done" in shown
