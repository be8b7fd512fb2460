"""Packs written by earlier releases, under whatever libraries are installed now."""

import json
import warnings
from importlib import metadata
from pathlib import Path

import mlflow
import pandas as pd
import pyarrow.parquet as pq
import pytest

import mlflow_spark_groups as sg
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.frameworks import sklearn as adapter
from mlflow_spark_groups.pack.code import pickling
from mlflow_spark_groups.pack.manifest import FORMAT
from tests.packs import arrays, make_forecaster, make_wide_nodes
from tests.packs.make import AWKWARD_ROWS
from tests.support.data import assert_close, sales, saved

pytestmark = pytest.mark.core
PACKS = sorted(path.parent for path in Path(__file__).parent.glob("v*/*/MLmodel"))
RECORDED = {
    f"{path.stem}/{name}": digests
    for path in sorted(Path(__file__).parent.glob("recorded/*.json"))
    for name, digests in json.loads(path.read_text()).items()
}


def test_the_present_format_has_its_packs():
    assert f"v{FORMAT}" in {pack.parent.name for pack in PACKS}
    assert {f"{pack.parent.name}/forest" for pack in PACKS} <= RECORDED.keys()


@pytest.mark.parametrize("pack", PACKS, ids=lambda pack: f"{pack.parent.name}-{pack.name}")
def test_a_kept_pack_opens_whole(pack):
    if pack.name == "torch":
        pytest.importorskip("torch")
    kept = json.loads((pack.parent / "expected.json").read_text())
    rows = AWKWARD_ROWS if pack.name == "awkward" else pd.DataFrame(kept["rows"])
    expected = kept["predictions"][pack.name]
    model = sg.load_model(pack)
    manifest = json.loads((pack / "manifest.json").read_text())
    versions = (manifest["libraries"].get("scikit-learn"), metadata.version("scikit-learn"))
    is_same = versions[0] in (None, versions[1])

    def check(predictions, wanted=expected):
        if pack.name == "classifier":
            assert list(predictions) == wanted
        else:
            assert_close(predictions, wanted, 1e-5 if pack.name in ("torch", "xgboost") else 1e-9)

    assert sg.verify(pack).ok and len(model.groups) == len(model)
    if manifest["python"] not in (None, pickling.PYTHON):
        with pytest.raises(sg.GroupsError, match=f"for Python {manifest['python']}"):
            model.predict(rows)
        return
    if is_same or pack.name not in ("pickle", "local_class"):
        check(model.predict(rows))
        check(mlflow.pyfunc.load_model(str(pack)).predict(rows).prediction)
    else:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                check(model.predict(rows))
            except sg.GroupsError as error:
                warnings.warn(str(error), stacklevel=1)
        assert any(all(version in str(w.message) for version in versions) for w in caught)
    if is_same and model.group_by and pack.name not in ("scoring_only", "function", "awkward", "pooled"):
        group = rows[rows.store == 0]
        check(model[0].predict(group[model.features]), [expected[row] for row in group.index])


@pytest.mark.parametrize("name", RECORDED)
def test_rebuilt_models_have_the_recorded_arrays(name, monkeypatch):
    """Predictions do not show a wrong impurity or row count, though feature importances would."""
    monkeypatch.setattr(pickling, "loads", arrays.loads)
    monkeypatch.setattr(adapter, "Pipeline", arrays.stand_in("sklearn.pipeline", "Pipeline"))
    model = sg.load_model(Path(__file__).parent / name)
    rebuilt = {key: model[key] for key in model}
    assert all(isinstance(estimator, arrays.StandIn) for estimator in rebuilt.values())
    assert RECORDED[name] and arrays.digests(rebuilt) == RECORDED[name]


def test_trees_of_scikit_learn_1_10_have_the_recorded_arrays(monkeypatch):
    monkeypatch.setattr(pickling, "loads", arrays.loads)
    table = pq.read_table(make_wide_nodes.FOLDER / "entries.parquet")
    rebuilt = [entries.decode(entries.from_table(table, row)) for row in range(len(table))]
    assert arrays.digests(rebuilt) == json.loads((make_wide_nodes.FOLDER / "recorded.json").read_text())


def test_a_kept_interval_has_its_recorded_width():
    model, rows = sg.load_model(Path(__file__).parent / "v2/pooled"), sales(2, 3)
    scored = model.transform(rows)
    assert_close(scored.prediction_upper - scored.prediction, model.groups.half_width[rows.store])


def test_a_kept_forecaster_repeats_its_last_season():
    pytest.importorskip("statsforecast")
    found, past = sg.load_model(make_forecaster.FOLDER).forecast(3), make_forecaster.ROWS[-12:-9]
    assert found.month.tolist() == (past.month + pd.DateOffset(years=1)).tolist()
    assert_close(found.prediction, past.sales)
    assert (found.prediction_lower < found.prediction).all()


def test_code_for_another_python_is_refused_and_not_run(tmp_path, monkeypatch):
    model = saved(
        {1: 2.0}, tmp_path / "pack", features=["price"], predict=lambda slope, rows: slope * rows.price
    )
    monkeypatch.setattr(pickling, "PYTHON", "3.99")
    with pytest.raises(sg.GroupsError, match=r"for Python 3\.\d+, and this is Python 3\.99"):
        model.predict(sales().query("store == 1"))
