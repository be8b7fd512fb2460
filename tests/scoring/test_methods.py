"""Models that need no target, and all their methods."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.cluster import DBSCAN, KMeans
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import Ridge
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, TargetEncoder

import mlflow_spark_groups as sg
from mlflow_spark_groups.errors import InputError
from tests.support.data import FEATURES, assert_close, sales, saved, to_spark, trained

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment")]
DF = sales(4).drop(columns="sales")


@pytest.mark.parametrize(
    ("estimator", "methods"),
    [
        (IsolationForest(n_estimators=5, random_state=0), ["predict", "decision_function", "score_samples"]),
        (make_pipeline(StandardScaler(), KMeans(3, random_state=0)), ["predict", "transform"]),
        (GaussianMixture(2, random_state=0), ["predict", "predict_proba", "score_samples"]),
        (PCA(), ["transform", "score_samples"]),
        (StandardScaler(), ["transform"]),
        (FunctionTransformer(np.tanh), ["transform"]),
    ],
    ids=["forest", "clusters", "mixture", "components", "scaler", "function"],
)
def test_every_method_answers_as_the_model_does(estimator, methods):
    model = trained(DF, estimator, target=None)
    assert model.transform(DF).equals(model.transform(DF, method=methods[0]))
    for key, rows in DF.groupby("store"):
        own = clone(estimator).fit(rows[FEATURES])
        for method in methods:
            found = model.transform(DF, method=method).prediction[DF.store == key].tolist()
            if method == "transform":
                names = own.get_feature_names_out() if hasattr(own, "get_feature_names_out") else FEATURES
                assert list(found[0]) == list(names)
                found = pd.DataFrame(found)
            expected = np.asarray(getattr(own, method)(rows[FEATURES]))
            assert np.asarray(found).dtype.kind == expected.dtype.kind
            assert_close(found, expected)
    with pytest.raises(InputError, match=f"'score', but this model has only '{methods[0]}'"):
        model.transform(DF, method="score")


def test_an_output_that_a_group_lacks_is_null(spark, tmp_path):
    df = DF.assign(shelf=np.where(DF.price > 0, "a.b", "s" + DF.store.astype(str)), note="x").reset_index()
    df["note"] = df.note.where(df.store > 0)
    encoder = make_column_transformer((OneHotEncoder(), ["shelf"]), remainder="passthrough")
    info = sg.train(df, encoder, group_by="store", features=["shelf", "note"], progress=False)
    model = sg.load_model(info.model_uri)
    expected = pd.concat(
        pd.get_dummies(rows.shelf, prefix="onehotencoder__shelf", dtype=float)
        for _, rows in df.groupby("store")
    ).sort_index()
    on_spark = model.transform(to_spark(spark, df, tmp_path)).sort("index").select("prediction.*").toPandas()
    served = mlflow.pyfunc.load_model(info.model_uri).predict(df)
    for found in (pd.DataFrame(model.predict(df)), on_spark, served):
        assert found["remainder__note"].fillna("").tolist() == df.note.fillna("").tolist()
        pd.testing.assert_frame_equal(found.drop(columns="remainder__note"), expected, check_like=True)


def test_methods_survive_retraining_a_checkpoint_and_packing_again(tmp_path):
    df = DF.assign(promo=DF.promo.where(DF.store != 1, DF.price))  # which leaves store 1 one component
    options = {"target": None, "checkpoint": tmp_path / "kept"}
    first = trained(df, PCA(0.95), **options)
    expected = pd.DataFrame(first.predict(df))
    assert expected.pca1.isna().tolist() == (df.store == 1).tolist()
    for model in (
        trained(df, PCA(0.95), **options),
        trained(df[df.store == 1], PCA(0.95), target=None, base=first),
        saved(dict(first.items()), tmp_path / "again"),
    ):
        pd.testing.assert_frame_equal(pd.DataFrame(model.predict(df)), expected)
        assert model.transform(df[df.store != 1], method="score_samples").prediction.notna().all()


@pytest.mark.parametrize("estimator", [Ridge(), make_pipeline(TargetEncoder(), KMeans(2))])
def test_an_estimator_that_needs_a_target_is_refused_without_one(estimator):
    with pytest.raises(InputError, match="target is empty"):
        trained(DF, estimator, target=None)


def test_no_rows_are_held_out_where_nothing_can_be_measured():
    with pytest.raises(InputError, match="Leave out test_size"):
        trained(DF, KMeans(2), target=None, test_size=0.2)


def test_a_model_that_cannot_score_new_rows_is_refused():
    with pytest.raises(InputError, match="DBSCAN has no method 'predict'"):
        trained(DF, DBSCAN(), target=None)
