"""Bundles from the `mleap` package's scikit-learn exporter predict what their pipelines do."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mlflow_spark_groups as sg
from mlflow_spark_groups.errors import InputError
from tests.support.data import assert_close

REGRESSORS = ["linear", "standard_scaler", "min_max_scaler", "categories", "imputer", "tree", "forest"]
CLASSIFIERS = ["logistic", "multinomial", "tree_classifier", "forest_classifier"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    subprocess.run([sys.executable, Path(__file__).with_name("python_exporter.py"), folder], check=True)
    return folder


@pytest.mark.parametrize("suffix", [".zip", ""], ids=["zip", "folder"])
@pytest.mark.parametrize("name", REGRESSORS + CLASSIFIERS)
def test_a_bundle_predicts_what_its_pipeline_does(exported, name, suffix):
    bundle, rows = sg.load_mleap(exported / f"{name}{suffix}"), pd.read_parquet(exported / "rows.parquet")
    with np.load(exported / f"{name}.npz") as answers:
        assert_close(bundle.predict(rows), answers["prediction"])
        if name in CLASSIFIERS:
            assert_close(bundle.predict_proba(rows), answers["probability"])


def test_an_op_that_needs_the_jvm_is_named(exported):
    with pytest.raises(InputError, match="sklearn_binarizer.*JVM"):
        sg.load_mleap(exported / "binarizer.zip")
