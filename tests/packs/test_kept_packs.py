"""Packs written by earlier releases, under whatever libraries are installed now."""

import json
import warnings
from importlib import metadata
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import mlflow_spark_groups as sg
from mlflow_spark_groups.pack.code import pickling
from mlflow_spark_groups.pack.manifest import FORMAT
from tests.support.data import assert_close, sales, saved

pytestmark = pytest.mark.core
PACKS = sorted(path.parent for path in Path(__file__).parent.glob("v*/*/MLmodel"))


def test_the_present_format_has_its_packs():
    assert f"v{FORMAT}" in {pack.parent.name for pack in PACKS}


@pytest.mark.parametrize("pack", PACKS, ids=lambda pack: f"{pack.parent.name}-{pack.name}")
def test_a_kept_pack_opens_whole(pack):
    if pack.name == "torch":
        pytest.importorskip("torch")
    kept = json.loads((pack.parent / "expected.json").read_text())
    rows = pd.DataFrame(kept["rows"])
    expected = kept["predictions"][pack.name]
    model = sg.load_model(pack)
    logged = json.loads((pack / "manifest.json").read_text())["libraries"]
    versions = (logged.get("scikit-learn"), metadata.version("scikit-learn"))
    is_same = versions[0] in (None, versions[1])

    def check(predictions, wanted=expected):
        if pack.name == "classifier":
            assert list(predictions) == wanted
        else:
            assert_close(predictions, wanted, 1e-5 if pack.name in ("torch", "xgboost") else 1e-9)

    assert sg.verify(pack).ok and len(model.groups) == len(model)
    if is_same or pack.name != "pickle":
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
    if is_same and model.group_by and pack.name not in ("scoring_only", "function"):
        own = rows[rows.store == 0]
        check(model[0].predict(own[model.features]), [expected[row] for row in own.index])


def test_code_for_another_python_is_refused_and_not_run(tmp_path, monkeypatch):
    model = saved(
        {1: 2.0}, tmp_path / "pack", features=["price"], predict=lambda slope, rows: slope * rows.price
    )
    monkeypatch.setattr(pickling, "PYTHON", "3.99")
    with pytest.raises(sg.GroupsError, match=r"for Python 3\.\d+, and this is Python 3\.99"):
        model.predict(sales().query("store == 1"))
