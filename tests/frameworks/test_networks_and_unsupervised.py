"""Perceptrons, outlier forests, clusters and transformers, against their own methods."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, OneHotEncoder, RobustScaler, StandardScaler

from mlflow_spark_groups.compiled.input_matrix import REFUSED
from mlflow_spark_groups.compiled.layout import unflatten
from mlflow_spark_groups.compiled.program import METHODS
from mlflow_spark_groups.compiled.program_bank import Bank, run
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.frameworks.verification import disagreement
from mlflow_spark_groups.scoring import model_loading
from tests.compiled import oracle
from tests.support.data import assert_close, saved

pytestmark = oracle.MARKS
seeds, dtypes = st.integers(0, 1000), st.sampled_from(["float64", "float64", "float32"])
few = settings(max_examples=15)


def check(model, train, methods, *frames, answered=0.9):
    """The program has exactly these methods. It answers most of the first frame, and never wrongly."""
    entry = entries.encode(model, list(train), set())
    assert entry.not_compiled is None
    assert disagreement(model, entry, list(train), train) is None
    oracle.assert_same(entries.decode(entry), model)
    program, tolerance = unflatten(entry.flat), 1e-5 if (train.dtypes == "float32").any() else 1e-9
    bank = Bank.of(program)
    for method, number in METHODS.items():
        for rows in frames:
            found, status = run(program, oracle.inputs_of(rows), number, bank)
            if method not in methods:
                assert (status == REFUSED).all()
                continue
            oracle.assert_every_way_agrees(bank, rows, found.shape[1], number)
            assert rows is not frames[0] or (status == 0).mean() >= answered
            if (status == 0).any():
                expected = np.asarray(getattr(model, method)(rows[status == 0])).reshape(-1, found.shape[1])
                scale = np.nanmedian(np.abs(expected).max(axis=1))
                np.testing.assert_allclose(
                    found[status == 0], expected, rtol=tolerance, atol=tolerance * scale
                )
            for row in np.flatnonzero(status == REFUSED)[:2]:
                with pytest.raises(ValueError):
                    getattr(model, method)(rows.iloc[[row]])


def fit(model, frame, y=None):
    with warnings.catch_warnings(action="ignore"):
        return model.fit(frame, y)


@few
@given(
    seeds,
    st.sampled_from([2, 3, 30, "auto"]),
    st.sampled_from([1.0, 0.5, 1]),
    st.sampled_from(["auto", 0.1]),
    st.booleans(),
    st.sampled_from([0.0, 0.1]),
)
def test_isolation_forests(seed, samples, features, contamination, bootstrap, holes):
    train, options = (
        oracle.numbers(seed, holes=holes),
        {"contamination": contamination, "bootstrap": bootstrap},
    )
    model = IsolationForest(
        n_estimators=6, max_samples=samples, max_features=features, random_state=seed, **options
    )
    rows, methods = oracle.numbers(seed + 1, holes=0.1), ["predict", "decision_function", "score_samples"]
    # Tiny trees give many rows the very score at the cutoff, and the model labels those.
    check(
        fit(model, train),
        train,
        methods,
        rows,
        train,
        oracle.awkward(rows),
        answered=0.9 * (samples == "auto"),
    )


@few
@given(
    seeds, st.sampled_from([KMeans, MiniBatchKMeans]), st.integers(1, 9), dtypes, st.sampled_from([0, 1e7])
)
def test_k_means(seed, kind, clusters, dtype, shift):
    train, rows = ((oracle.numbers(seed + i) + shift).astype(dtype) for i in range(2))
    model = fit(kind(clusters, n_init=1, random_state=seed), train)
    centres = model.cluster_centers_
    ties = pd.DataFrame([*centres, *(centres + centres[::-1]) / 2], columns=train.columns, dtype=dtype)
    is_easy = dtype == "float64" and not shift
    check(model, train, ["predict", "transform"], rows, ties, oracle.awkward(rows), answered=0.9 * is_easy)


@few
@given(
    seeds,
    st.lists(st.integers(1, 9), max_size=3),
    st.sampled_from(["relu", "tanh", "logistic", "identity"]),
    st.sampled_from(["adam", "lbfgs", "sgd"]),
    st.sampled_from(["number", "several", "positive"]),
    dtypes,
)
def test_perceptrons(seed, layers, activation, solver, target, dtype):
    train, rows = oracle.numbers(seed).astype(dtype), oracle.numbers(seed + 1).astype(dtype)
    network = MLPRegressor(
        hidden_layer_sizes=layers, activation=activation, solver=solver, max_iter=4, random_state=seed
    )
    if target == "positive" and "loss" in network.get_params():
        network.set_params(loss="poisson")
    model = fit(make_pipeline(StandardScaler(), network), train, oracle.target(train, target).astype(dtype))
    check(model, train, ["predict"], rows, oracle.awkward(rows).clip(-1e3, 1e3))


@few
@given(seeds, st.sampled_from([None, 1, 2, 0.9]), st.booleans(), dtypes, st.sampled_from([0, 1e9]))
def test_pca(seed, components, whiten, dtype, shift):
    train, rows = ((oracle.numbers(seed + i) + shift * (dtype == "float64")).astype(dtype) for i in range(2))
    model = fit(PCA(components, whiten=whiten, svd_solver="full"), train)
    check(model, train, ["transform"], rows, oracle.awkward(rows), answered=0 if shift else 0.9)


@pytest.mark.parametrize("kinds", [("float64",) * 4, *oracle.DTYPES[:3]], ids=str)
@pytest.mark.parametrize("kind", [StandardScaler, RobustScaler, MinMaxScaler, MaxAbsScaler])
def test_scalers(kind, kinds):
    train, rows = (oracle.typed(oracle.numbers(seed), kinds) for seed in range(2))
    check(fit(kind(), train), train, ["transform"], rows, oracle.awkward(rows))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("last", "methods"),
    [
        (IsolationForest(n_estimators=4, random_state=0), ["predict", "decision_function", "score_samples"]),
        (KMeans(3, random_state=0), ["predict", "transform"]),
        (PCA(2, random_state=0), ["transform"]),
        (MLPRegressor(hidden_layer_sizes=5, max_iter=3, random_state=0), ["predict"]),
    ],
)
def test_after_encoders(last, methods, sparse):
    train = oracle.mixed(0)
    parts = (OneHotEncoder(handle_unknown="ignore"), ["city", "size"]), (StandardScaler(), ["a", "b"])
    model = make_pipeline(make_column_transformer(*parts, sparse_threshold=float(sparse)), last)
    check(fit(model, train, oracle.target(train)), train, methods, oracle.mixed(1, unseen=True))


@pytest.mark.parametrize(
    "model",
    [IsolationForest(n_estimators=2), KMeans(2), PCA(), StandardScaler(), MLPRegressor(max_iter=1)],
    ids=repr,
)
def test_an_unknown_attribute_stops_compiling(model):
    train = oracle.numbers(0)
    fit(model, train, oracle.target(train)).novelty_ = None
    assert "'novelty_', which the compiler does not know" in oracle.reason(model, train)


def test_what_stays_with_the_model():
    train, text = oracle.numbers(0), oracle.mixed(0)[["city"]]
    wide = fit(MLPRegressor(hidden_layer_sizes=(200, 200), max_iter=1), train, oracle.target(train))
    assert "its own predict is quicker" in oracle.reason(wide, train)
    assert "one row" in oracle.reason(fit(IsolationForest(n_estimators=2), train[:1]), train)
    assert "sparse" in oracle.reason(fit(make_pipeline(OneHotEncoder(), MaxAbsScaler()), text), text)


@pytest.fixture
def kernel_only(monkeypatch):
    monkeypatch.setattr(model_loading, "predictor", lambda *_: pytest.fail("a model's own method was called"))


@pytest.mark.usefixtures("kernel_only")
@pytest.mark.parametrize("scoring_only", [False, True])
def test_named_outputs_go_to_their_own_columns(tmp_path, scoring_only):
    rows = oracle.numbers(0).assign(store=np.arange(120) % 4)
    scalers = [
        make_pipeline(make_column_transformer(("passthrough", list(n))), StandardScaler())
        for n in ("ac", "abc", "cba")
    ]
    models = dict(enumerate(fit(model, rows[oracle.NUMBERS]) for model in [*scalers, PCA(2)]))
    found = pd.DataFrame(saved(models, tmp_path / "pack", scoring_only=scoring_only).predict(rows))
    expected = pd.concat(
        pd.DataFrame(
            models[key].transform(own[oracle.NUMBERS]), own.index, models[key].get_feature_names_out()
        )
        for key, own in rows.groupby("store")
    )
    pd.testing.assert_frame_equal(found, expected.sort_index(), check_like=True, rtol=1e-9)


@pytest.mark.usefixtures("kernel_only")
@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (IsolationForest(n_estimators=3, random_state=0), "predict"),
        (IsolationForest(n_estimators=3, random_state=0), "score_samples"),
        (KMeans(3, random_state=0), "predict"),
        (KMeans(3, random_state=0), "transform"),
        (PCA(2), "transform"),
    ],
)
def test_a_pack_made_for_a_method(tmp_path, estimator, method):
    rows, model = oracle.numbers(1), fit(estimator, oracle.numbers(0))
    found = saved({7: model}, tmp_path / "pack", method=method).predict(rows.assign(store=7))
    expected = getattr(model, method)(rows)
    assert found.dtype.kind == expected.dtype.kind
    assert_close(found, expected)


def test_a_method_that_the_program_lacks_leaves_the_model_uncompiled(tmp_path):
    rows = oracle.numbers(0)
    pack = saved({7: (model := fit(PCA(2), rows))}, tmp_path / "pack", method="score_samples")
    assert pack.groups.not_compiled.tolist() == ["the pack's method is score_samples"]
    assert_close(pack.predict(rows.assign(store=7)), model.score_samples(rows))
