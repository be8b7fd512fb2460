"""The pack as an MLflow model."""

import subprocess
import sys
import textwrap
from importlib import metadata

import mlflow
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVR

import mlflow_spark_groups as sg
from tests.support.data import FEATURES, assert_close, fit_each, predict_each, sales, saved

pytestmark = pytest.mark.core
DATA = sales()
INPUTS = DATA.drop(columns="sales")
RIDGES = fit_each(DATA, Ridge())


def run_python(source, folder):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_every_kind_of_uri_loads(experiment):
    with mlflow.start_run() as run:
        info = sg.log_model(
            RIDGES,
            name="ridges",
            group_by="store",
            registered_model_name="by-uri",
            metadata={"a": 1},
            input_example=INPUTS[:2],
        )
    mlflow.MlflowClient().set_registered_model_alias("by-uri", "champion", info.registered_model_version)
    for uri in (
        info.model_uri,
        f"runs:/{run.info.run_id}/ridges",
        "models:/by-uri/1",
        "models:/by-uri@champion",
    ):
        assert_close(sg.load_model(uri).predict(INPUTS), predict_each(RIDGES, DATA))
        assert_close(mlflow.pyfunc.load_model(uri).predict(INPUTS).prediction, predict_each(RIDGES, DATA))
    loaded = mlflow.pyfunc.load_model(info.model_uri)
    assert loaded.metadata.metadata == {"a": 1} and len(loaded.input_example) == 2
    assert loaded.metadata.get_input_schema().input_names() == ["store", *FEATURES]
    with pytest.raises(sg.GroupsError, match="by-uri@nobody was not found"):
        sg.load_model("models:/by-uri@nobody")


def test_requirements_name_the_models_libraries_and_not_this_package(tmp_path):
    saved(
        fit_each(DATA, LGBMRegressor(n_estimators=2, verbose=-1)),
        tmp_path / "p",
        extra_pip_requirements=["six"],
    )
    requirements = (tmp_path / "p" / "requirements.txt").read_text().split()
    assert {f"lightgbm=={metadata.version('lightgbm')}", "six", *sg.get_default_pip_requirements()} <= set(
        requirements
    )
    assert not [line for line in requirements if "spark" in line]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "switch", ["MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "MLFLOW_ALLOW_PICKLE_DESERIALIZATION"]
)
def test_with_pickles_forbidden_only_compiled_models_score(tmp_path, monkeypatch, switch):
    model = saved(RIDGES | {5: fit_each(DATA, SVR())[5]}, tmp_path / "pack")
    model.predict(DATA)
    monkeypatch.setenv(switch, "false")
    compiled = DATA[DATA.store < 5]
    assert_close(model.predict(compiled), predict_each(RIDGES, compiled))
    assert len(model.groups) == 6
    for forbidden in (lambda: model[0], lambda: model.predict(DATA)):
        with pytest.raises(sg.GroupsError, match=switch):
            forbidden()


def test_a_scoring_only_pack_needs_no_scikit_learn_spark_or_mlflow(tmp_path):
    model = saved(saved(RIDGES, tmp_path / "full"), tmp_path / "slim", scoring_only=True)
    with pytest.raises(sg.GroupsError, match="scoring_only"):
        model[0]
    with pytest.raises(sg.GroupsError, match="store=0 cannot predict the row"):
        model.predict(DATA.assign(price=np.nan))
    with pytest.raises(sg.GroupsError, match="SVR has no compiled form"):
        saved(fit_each(DATA, SVR()), tmp_path / "never", scoring_only=True)
    assert "scikit" not in (tmp_path / "slim" / "requirements.txt").read_text()
    source = """
        import sys
        sys.modules.update(dict.fromkeys(["sklearn", "pyspark", "torch", "mlflow", "boto3"]))
        import pandas as pd, mlflow_spark_groups as sg
        print(sg.load_model("slim").predict(pd.DataFrame({"store": [1], "price": 0.0, "promo": 0.0}))[0])
    """
    assert float(run_python(source, tmp_path)) == RIDGES[1].intercept_


def test_a_users_classes_load_after_their_source_has_gone(tmp_path):
    module = "class Model:\n    def predict(self, rows): return rows.x * {}\n"
    for name, factor, code_paths in (("a", 2, None), ("b", 3, ["mine.py"]), ("c", 40, ["mine.py"])):
        (tmp_path / "mine.py").write_text(module.format(factor))
        run_python(
            f"import mine, mlflow_spark_groups as sg\n"
            f"sg.save_model(mine.Model(), {name!r}, features=['x'], code_paths={code_paths})",
            tmp_path,
        )
        (tmp_path / "mine.py").unlink()
    source = """
        import pandas as pd, mlflow_spark_groups as sg
        print([int(sg.load_model(name).predict(pd.DataFrame({"x": [1.0]}))[0]) for name in "abcb"])
    """
    assert run_python(source, tmp_path) == "[2, 3, 40, 3]"


def test_none_in_text_means_what_it_does_to_the_model(tmp_path):
    df = pd.DataFrame({"kind": pd.Series(["a", np.nan, "b"] * 3, dtype=object), "y": [1.0, 5.0, 9.0] * 3})
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["kind"]))
    own = make_pipeline(encoder, Ridge()).fit(df[["kind"]], df.y)
    new = pd.DataFrame({"kind": pd.Series(["a", None, np.nan, "c"], dtype=object)})
    for name, example in (("plain", None), ("typed", df[:1])):
        assert_close(
            saved(own, tmp_path / name, group_by=None, input_example=example).predict(new), own.predict(new)
        )


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ({}, {}, "no models"),
        ({1: Ridge()}, {"features": FEATURES}, "key 1 .* not fitted"),
        ({1: RIDGES[1], 2: "text"}, {}, "key 2 .* no method 'predict'"),
        ({(1, 2): RIDGES[1]}, {}, "does not fit group_by"),
        ({1: RIDGES[1], "2": RIDGES[2]}, {}, "mixes types"),
        (RIDGES, {"group_by": None}, "need group_by"),
        (RIDGES[1], {}, "this is one model"),
        (RIDGES, {"features": ["price"]}, "was fitted on"),
        ({1: Ridge().fit([[0], [1]], [0, 1])}, {}, "Pass features"),
        (
            RIDGES | {9: LogisticRegression().fit(DATA[FEATURES], DATA.sales > 0)},
            {},
            "Classifiers and other models",
        ),
    ],
)
def test_bad_models_are_refused_and_leave_nothing(tmp_path, models, options, message):
    with pytest.raises(sg.GroupsError, match=message):
        saved(models, tmp_path / "pack", **options)
    assert not list(tmp_path.iterdir())
