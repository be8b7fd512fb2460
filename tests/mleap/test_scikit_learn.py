"""Bundles of scikit-learn models, against the models' own methods and MLeap's JVM runtime."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, linear_model, preprocessing, tree
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

import mlflow_spark_groups as sg
from tests.mleap.cases import NUMBERS, assert_same, on_thresholds, rows

ALL = [*NUMBERS, "town", "size"]
HOLES, UNSEEN = {"holes": True}, {"unseen": True}


def encoded(encoder, model):
    return make_pipeline(make_column_transformer((encoder, ["town", "size"]), remainder="passthrough"), model)


def scaled(*steps):
    return make_pipeline(preprocessing.StandardScaler(), *steps)


def forest(kind=ensemble.RandomForestRegressor):
    return kind(5, min_samples_leaf=3, random_state=0)


CASES = {
    "ridge": (scaled(linear_model.Ridge()), "y", NUMBERS, {}),
    "poisson": (
        make_pipeline(preprocessing.RobustScaler(), linear_model.PoissonRegressor()),
        "grade",
        NUMBERS,
        {},
    ),
    "clipped": (make_pipeline(preprocessing.MinMaxScaler(clip=True), linear_model.Ridge()), "y", NUMBERS, {}),
    "imputed": (make_pipeline(SimpleImputer(add_indicator=True), linear_model.Ridge()), "y", NUMBERS, HOLES),
    "scaled_imputed": (scaled(SimpleImputer(), forest()), "y", NUMBERS, HOLES),
    "logistic": (linear_model.LogisticRegression(), "high", NUMBERS, {}),
    "softmax": (scaled(linear_model.LogisticRegression()), "word", NUMBERS, {}),
    "labels_only": (linear_model.RidgeClassifier(), "word", NUMBERS, {}),
    "tree": (tree.DecisionTreeRegressor(random_state=0), "y", NUMBERS, HOLES),
    "tree_classifier": (tree.DecisionTreeClassifier(max_depth=4), "word", NUMBERS, HOLES),
    "forest": (scaled(forest()), "y", NUMBERS, HOLES),
    "forest_classifier": (forest(ensemble.RandomForestClassifier), "grade", NUMBERS, HOLES),
    "boosted": (ensemble.GradientBoostingRegressor(n_estimators=5), "y", NUMBERS, {}),
    "boosted_classifier": (ensemble.GradientBoostingClassifier(n_estimators=5), "high", NUMBERS, {}),
    "histogram": (ensemble.HistGradientBoostingClassifier(max_iter=5), "word", NUMBERS, HOLES),
    "categories": (
        ensemble.HistGradientBoostingRegressor(max_iter=5, categorical_features=["size"]),
        "y",
        [*NUMBERS, "size"],
        HOLES | UNSEEN,
    ),
    "one_hot": (
        encoded(preprocessing.OneHotEncoder(handle_unknown="ignore"), linear_model.Ridge()),
        "y",
        ALL,
        UNSEEN,
    ),
    "ordinal": (
        encoded(
            preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan), forest()
        ),
        "y",
        ALL,
        HOLES | UNSEEN,
    ),
    "lightgbm": (LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1), "y", NUMBERS, HOLES),
    "lightgbm_classifier": (LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1), "word", NUMBERS, HOLES),
    "xgboost": (XGBRegressor(n_estimators=5, n_jobs=1), "y", NUMBERS, HOLES),
    "xgboost_classifier": (XGBClassifier(n_estimators=5, n_jobs=1), "high", NUMBERS, HOLES),
}


@pytest.fixture(scope="module", params=CASES)
def exported(request, tmp_path_factory):
    model, target, features, options = CASES[request.param]
    training = rows(holes="holes" in options)
    model.fit(training[features], training[target])
    path = tmp_path_factory.mktemp("bundle") / "model.zip"
    sg.export_mleap(model, path, data=training.head(5))
    return model, path, on_thresholds(rows(200, seed=1, **options))[features]


def test_the_loaded_bundle_predicts_what_the_model_does(exported):
    model, path, frame = exported
    bundle = sg.load_mleap(path)
    assert_same(bundle.predict(frame[frame.columns[::-1]]), model.predict(frame))
    assert_same(bundle.predict(frame.head(1)), model.predict(frame.head(1)))
    assert bundle.predict(frame.head(0)).shape == (0,)
    if hasattr(model, "predict_proba"):
        assert_same(bundle.predict_proba(frame), model.predict_proba(frame))
    else:
        with pytest.raises(sg.GroupsError, match="no probabilities"):
            bundle.predict_proba(frame)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_the_loaded_bundle_refuses_the_numbers_that_the_model_does(exported, value):
    model, path, frame = exported
    bundle = sg.load_mleap(path)
    for name in frame.select_dtypes("number"):
        row = frame.head(1).assign(**{name: value})
        try:
            expected = model.predict(row)
        except ValueError:
            with pytest.raises(sg.GroupsError, match="missing or infinite"):
                bundle.predict(row)
        else:
            assert_same(bundle.predict(row), expected)


def test_refusals_follow_encoders_and_survive_packing_and_exporting_again(tmp_path):
    encoder = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    frame = rows()[ALL]
    model = encoded(encoder, linear_model.LogisticRegression()).fit(frame, rows().high)
    sg.export_mleap(model, tmp_path / "a.zip", data=frame)
    sg.save_model(sg.load_mleap(tmp_path / "a.zip"), tmp_path / "pack")
    sg.export_mleap(pack := sg.load_model(tmp_path / "pack"), tmp_path / "b.zip", data=frame)
    for row in (frame.head(1).assign(town="unseen"), frame.head(1).assign(a=np.nan)):
        with pytest.raises(ValueError, match="NaN"):
            model.predict(row)
        for loaded in (pack, sg.load_mleap(tmp_path / "b.zip")):
            with pytest.raises(sg.GroupsError, match="missing"):
                loaded.predict(row)


def test_a_booster_fitted_on_an_array_takes_infinities(tmp_path):
    frame = rows()[NUMBERS]
    model = LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1).fit(frame.to_numpy(), rows().y)
    model = make_pipeline(make_column_transformer(("passthrough", NUMBERS)).fit(frame), model)
    sg.export_mleap(model, tmp_path / "a.zip", data=frame)
    frame = frame.assign(a=np.inf, b=1e9)
    assert_same(sg.load_mleap(tmp_path / "a.zip").predict(frame), model.predict(frame))


def test_the_jvm_runtime_predicts_what_the_model_does(runtime, exported):
    model, path, frame = exported
    expected = model.predict(frame)
    name = "label" if expected.dtype.kind in "OU" else "prediction"
    assert_same(runtime.score(path, frame, name)[name], expected)
    if hasattr(model, "predict_proba"):
        assert_same(
            np.stack(runtime.score(path, frame, "probability").probability), model.predict_proba(frame)
        )


@given(st.lists(st.floats(-1e30, 1e30), min_size=2, max_size=12, unique=True), st.booleans())
def test_a_branch_changes_at_the_very_double_where_the_model_changes(tmp_path_factory, values, scale):
    frame = pd.DataFrame({"x": values})
    model = scaled(tree.DecisionTreeRegressor()) if scale else tree.DecisionTreeRegressor()
    model.fit(frame, range(len(values)))
    path = tmp_path_factory.mktemp("bundle") / "tree.zip"
    sg.export_mleap(model, path, data=frame)
    bundle = sg.load_mleap(path)
    trees = bundle.program.head.terms
    edges = np.abs(trees.threshold)
    edges = np.r_[edges, -edges]
    probes = pd.DataFrame(
        {"x": np.r_[np.nan, edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)]}
    )
    assert bundle.predict(probes).tolist() == model.predict(probes).tolist()


def test_column_names_stay_text_and_never_collide(tmp_path):
    frame = rows()[NUMBERS].set_axis(["prediction", '../"x', "vector_assembler_0"], axis=1)
    model = linear_model.Ridge().fit(frame, rows().y)
    sg.export_mleap(model, tmp_path / "a.zip", data=frame)
    assert_same(sg.load_mleap(tmp_path / "a.zip").predict(frame), model.predict(frame))


def test_a_model_fitted_on_an_array_needs_features(tmp_path):
    frame = rows()
    model = linear_model.Ridge().fit(frame[["b", "a"]].to_numpy(), frame.y)
    with pytest.raises(sg.GroupsError, match="Pass features"):
        sg.export_mleap(model, tmp_path / "a.zip", data=frame)
    sg.export_mleap(model, tmp_path / "a.zip", data=frame, features=["b", "a"])
    assert_same(sg.load_mleap(tmp_path / "a.zip").predict(frame), model.predict(frame[["b", "a"]].to_numpy()))


@pytest.mark.parametrize(
    ("model", "features", "target", "reason"),
    [
        (KNeighborsRegressor(), NUMBERS, "y", "KNeighborsRegressor has no compiled form"),
        (make_pipeline(preprocessing.Normalizer(), linear_model.Ridge()), NUMBERS, "y", "Normalizer"),
        (MLPRegressor(activation="identity", max_iter=1), NUMBERS, "y", "it is a network"),
        (preprocessing.StandardScaler(), NUMBERS, "y", "neither a regressor"),
        (linear_model.Ridge(), NUMBERS, ["y", "high"], "2 values a row"),
        (linear_model.SGDClassifier("log_loss"), NUMBERS, "word", "one-vs-rest"),
        (
            make_pipeline(preprocessing.OneHotEncoder(), linear_model.Ridge()),
            ["big"],
            "y",
            "category 100000000",
        ),
        (make_pipeline(preprocessing.OneHotEncoder(), linear_model.Ridge()), ["gaps"], "y", "missing text"),
    ],
)
def test_what_mleap_cannot_express_is_refused(tmp_path, model, features, target, reason):
    frame = rows().assign(big=lambda own: own["size"] * 10**8, gaps=lambda own: own.town.where(own.a > 0))
    with pytest.raises(sg.GroupsError, match=reason):
        sg.export_mleap(model.fit(frame[features], frame[target]), tmp_path / "a.zip", data=frame)
    assert not list(tmp_path.iterdir())
