"""`n_jobs`: worker processes give the pack that this process gives, and keep every promise of a job."""

import importlib
import os
import signal
import sys
import time
from contextlib import suppress

import lightgbm
import pandas as pd
import psutil
import pytest
import threadpoolctl
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

import mlflow_spark_groups as sg
from mlflow_spark_groups.errors import InputError, TrainingError
from mlflow_spark_groups.training import isolation
from tests.support.data import FEATURES, assert_close, fit_each, predict_each, sales, trained

pytestmark = pytest.mark.usefixtures("experiment")
AS_IS = {"predict": lambda _, rows: rows.price, "n_jobs": 2}  # for a fit function that returns no model


@pytest.fixture(scope="module", autouse=True)
def _no_workers_outlive_the_module():
    yield
    isolation.end_spares()


def test_the_pack_is_the_same_with_any_number_of_processes(capsys):
    df = sales(40).assign(store=lambda df: "s" + df.store.astype(str))[:-25]
    HistGradientBoostingRegressor(max_iter=1).fit(df[FEATURES], df.sales)  # a fork would hang from here on
    candidates = {"line": Ridge(), "trees": HistGradientBoostingRegressor(max_iter=3, min_samples_leaf=3)}
    options = {"test_size": 0.25, "pool": True, "interval": 0.8, "progress": True}
    alone, shared = (trained(df, candidates, n_jobs=count, **options) for count in (None, 2))
    pd.testing.assert_frame_equal(shared.groups, alone.groups)
    pd.testing.assert_frame_equal(shared.transform(df), alone.transform(df))
    assert capsys.readouterr().err.count("left, 40 groups done") >= 2


def test_workers_share_the_cores_and_serve_the_next_job(monkeypatch):
    def fit(rows):
        lightgbm.LGBMRegressor(n_estimators=1, verbose=-1).fit(rows[FEATURES], rows.sales)
        threads = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
        return os.getpid(), threads, os.environ["SEASON"]

    jobs = []
    for season in ("spring", "autumn"):
        monkeypatch.setenv("SEASON", season)
        jobs.append(list(trained(sales(6), fit, **AS_IS).values()))
        assert all(threads <= max(1, os.cpu_count() // 2) and seen == season for _, threads, seen in jobs[-1])
    first, second = ({pid for pid, _, _ in job} for job in jobs)
    assert os.getpid() not in first | second and first & second


def test_a_module_that_was_edited_is_read_again(tmp_path, monkeypatch):
    def fit(rows):
        return importlib.import_module("edited_settings").VALUE

    monkeypatch.syspath_prepend(tmp_path)
    for value in (1, 1000):
        (tmp_path / "edited_settings.py").write_text(f"VALUE = {value}")
        assert set(trained(sales(2), fit, **AS_IS).values()) == {value}


def test_crashes_and_overruns_fail_only_their_groups():
    def fit(rows):
        ways = {3: lambda: signal.raise_signal(signal.SIGSEGV), 11: lambda: time.sleep(600), 20: sys.exit}
        ways.get(rows.store.iloc[0], lambda: None)()
        return Ridge().fit(rows[FEATURES], rows.sales)

    df = sales(30)
    with pytest.warns(sg.GroupsWarning, match="3 of 30 groups failed"):
        model = trained(df, fit, n_jobs=2, timeout=3)
    errors = model.groups.error.dropna()
    assert list(errors.index) == [3, 11, 20] and "Segmentation" in errors[3] and "timeout=3" in errors[11]
    others = df[~df.store.isin(errors.index)]
    assert_close(model.predict(others), predict_each(fit_each(others, Ridge()), others))


def test_an_interrupt_ends_the_fits_and_a_checkpoint_resumes(tmp_path, request):
    # A shell starts a background job with interrupts ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    def fit(rows):
        (tmp_path / f"{rows.store.iloc[0]}.fit").touch()
        if len(list(tmp_path.glob("*.fit"))) > 10 and "INTERRUPT" in os.environ:
            with suppress(FileExistsError), (tmp_path / "stuck").open("x") as file:
                print(os.getpid(), file=file, flush=True)
                os.kill(os.getppid(), signal.SIGINT)
            time.sleep(600)
        return rows.sales.sum()

    df, options = sales(20), AS_IS | {"checkpoint": tmp_path / "kept"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INTERRUPT", "1")
        with pytest.raises(KeyboardInterrupt):
            trained(df, fit, **options)
    assert not psutil.pid_exists(int((tmp_path / "stuck").read_text()))
    for path in tmp_path.glob("*.fit"):
        path.unlink()
    assert dict(trained(df, fit, **options)) == pytest.approx(df.groupby("store").sales.sum().to_dict())
    assert len(list(tmp_path.glob("*.fit"))) < 20


def test_a_job_that_fails_gives_up_and_says_where():
    def look_up_holidays(rows):
        raise KeyError("no calendar")

    with pytest.raises(TrainingError, match=r"(?s)gave up.*no calendar.*in look_up_holidays"):
        trained(sales(300, 2), look_up_holidays, **AS_IS)


@pytest.mark.parametrize("n_jobs", [0, 1.5, True, "all"])
def test_a_bad_count_is_named(n_jobs):
    with pytest.raises(InputError, match="^n_jobs is"):
        trained(sales(2), Ridge(), n_jobs=n_jobs)


def test_counts_are_scikit_learns(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    assert [isolation.process_count(n, 100) for n in (None, 1, 3, -1, -2, -20)] == [1, 1, 3, 8, 7, 1]
    assert [isolation.process_count(-1, groups) for groups in (1, 5)] == [2, 5]
