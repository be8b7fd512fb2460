"""``on_error="null"``. The oracle is each group's own model, asked about one row at a time."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVR

import mlflow_spark_groups as sg
from mlflow_spark_groups.scoring.refusals import refused_positions
from tests.support.data import FEATURES, assert_close, fit_each, sales, saved, to_spark, trained

pytestmark = [pytest.mark.usefixtures("experiment"), pytest.mark.filterwarnings("ignore:.*rows were refused")]
KNOWN = sales(stores=3, rows=20)
# Store 0 has a few bad rows, store 1 has none, and store 2 has nothing else.
NEW = KNOWN.drop(columns="sales").assign(
    price=lambda d: d.price.mask((d.store == 2) | ((d.store == 0) & (d.index % 4 == 0)))
)
BAD = NEW.price.isna().to_numpy()


def row_by_row(models, df, method="predict"):
    def answer(i):
        try:
            return getattr(models[df.store[i]], method)(df.loc[[i], FEATURES])[0]
        except ValueError:
            return None

    return [answer(i) for i in df.index]


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (Ridge(), {}),
        (Ridge(), {"scoring_only": True}),
        (Ridge(), {"whole_groups": True}),
        (SVR(), {}),
        (SVR(), {"predict": lambda model, rows: model.predict(rows[FEATURES]).squeeze()}),
    ],
)
def test_only_refused_rows_are_null_in_any_batch(tmp_path, estimator, options):
    models = fit_each(KNOWN, estimator)
    model, expected = saved(models, tmp_path / "pack", **options), row_by_row(models, NEW)
    assert [value is None for value in expected] == BAD.tolist()
    with pytest.raises(sg.GroupsError, match="(?s)store=0.*on_error='null'"):
        model.predict(NEW)
    with pytest.warns(sg.GroupsWarning, match=f"{BAD.sum()} of 60 rows were refused.*store=0"):
        assert_close(model.predict(NEW, on_error="null"), expected)
    assert_close(model.transform(NEW[::-1], on_error="null").prediction[::-1], expected)
    batches = [model.predict(NEW[at : at + 7], on_error="null") for at in range(0, len(NEW), 7)]
    assert_close(np.concatenate(batches), expected)
    pyfunc = mlflow.pyfunc.load_model(str(tmp_path / "pack"))
    assert_close(pyfunc.predict(NEW, {"on_error": "null"}).prediction, expected)


@pytest.mark.parametrize("estimator", [LogisticRegression(), KNeighborsClassifier()])
@pytest.mark.parametrize("labels", [("low", "high"), (False, True), (0, 2**60 + 1)])
def test_labels_keep_their_type(tmp_path, estimator, labels):
    models = fit_each(KNOWN.assign(sales=[labels[high] for high in (KNOWN.price > 0).tolist()]), estimator)
    model = saved(models, tmp_path / "pack")
    found = model.predict(NEW, on_error="null").tolist()
    assert found == row_by_row(models, NEW)
    assert set(map(type, found)) == {type(None), type(labels[0])}
    shares = [[np.nan] * 2 if row is None else row for row in row_by_row(models, NEW, "predict_proba")]
    assert_close(model.predict_proba(NEW, on_error="null"), shares)


def test_a_series_with_a_refused_row_is_null_throughout(tmp_path):
    models = fit_each(KNOWN, Ridge())
    model = saved(
        models,
        tmp_path / "pack",
        predict=lambda model, rows: model.predict(rows[FEATURES]).cumsum(),
        whole_groups=True,
    )
    found, intact = model.predict(NEW, on_error="null"), NEW.store == 1
    assert np.isnan(found[~intact]).all()
    assert_close(found[intact], models[1].predict(NEW[intact][FEATURES]).cumsum())


def test_a_bundle_refuses_an_unseen_category(tmp_path):
    rows = pd.DataFrame({"town": ["a", "b", "c"] * 4})
    pipeline = make_pipeline(OneHotEncoder(), Ridge()).fit(rows, np.arange(12))
    sg.export_mleap(pipeline, tmp_path / "model.zip", data=rows)
    model = saved(sg.load_mleap(tmp_path / "model.zip"), tmp_path / "bundle", group_by=None)
    expected = np.where(rows.index == 3, np.nan, pipeline.predict(rows))
    rows.loc[3, "town"] = "never seen"
    with pytest.raises(sg.GroupsError, match="never seen.*on_error='null'"):
        model.predict(rows)
    assert_close(model.predict(rows, on_error="null"), expected)


def test_a_null_vector_or_one_of_another_length():
    vectors = KNOWN[["store", "sales"]].assign(x=list(KNOWN[FEATURES].to_numpy()))
    model, expected = trained(vectors, Ridge()), row_by_row(fit_each(KNOWN, Ridge()), KNOWN)
    vectors["x"], expected[:2] = [None, np.ones(3), *vectors.x[2:]], [None, None]
    assert_close(model.predict(vectors, on_error="null"), expected)


def test_a_network_refuses_an_id_that_it_has_no_embedding_for(tmp_path):
    torch = pytest.importorskip("torch")
    network, rows = torch.nn.Embedding(5, 2), pd.DataFrame({"item": [0, 9, 4, 2, 7]})
    model = saved(network, tmp_path / "pack", group_by=None, features=["item"])
    expected = [network.weight[i].tolist() if i < 5 else [np.nan] * 2 for i in rows.item]
    assert_close(model.predict(rows, on_error="null"), expected, 1e-5)


@pytest.mark.parametrize(
    "fault",
    [ImportError("no such library"), MemoryError(), FileNotFoundError(), RuntimeError("CUDA error: assert")],
)
def test_a_fault_of_the_machine_is_not_a_null(tmp_path, fault):
    def predict(model, rows):
        if rows.price.isna().any():
            raise fault
        return model.predict(rows[FEATURES])

    model = saved(fit_each(KNOWN, Ridge()), tmp_path / "pack", predict=predict)
    with pytest.raises(sg.GroupsError, match=type(fault).__name__) as raised:
        model.predict(NEW, on_error="null")
    assert "on_error" not in str(raised.value)


@pytest.mark.parametrize(
    "predict", [lambda model, rows: rows["cost"], lambda model, rows: model.predict(rows[["price"]])]
)
def test_a_column_that_a_function_misses_is_not_a_null(tmp_path, predict):
    model = saved(fit_each(KNOWN, Ridge()), tmp_path / "pack", predict=predict)
    with pytest.raises(sg.GroupsError, match="cost|promo"):
        model.predict(NEW, on_error="null")


@pytest.mark.parametrize("scoring_only", [False, True])
def test_a_missing_method_is_not_a_null(tmp_path, scoring_only):
    models = fit_each(KNOWN.assign(sales=KNOWN.price > 0), RidgeClassifier())
    with pytest.raises(sg.GroupsError, match="predict_proba|no probabilities"):
        saved(models, tmp_path / "pack", scoring_only=scoring_only).predict_proba(NEW, on_error="null")


def test_bad_input_and_damage_still_raise(tmp_path):
    model = saved(fit_each(KNOWN, SVR()), tmp_path / "pack", input_example=KNOWN.drop(columns="sales"))
    for rows, message in [
        (NEW.drop(columns="promo"), "promo"),
        (NEW.assign(promo="yes"), "promo"),
        (NEW.assign(store=99), "store=99 has no model"),
    ]:
        with pytest.raises(sg.GroupsError, match=message):
            model.predict(rows, on_error="null")
    with pytest.raises(sg.GroupsError, match="on_error is 'skip'"):
        model.predict(NEW, on_error="skip")
    saved(fit_each(KNOWN, SVR(C=2)), tmp_path / "damaged")
    for shard in (tmp_path / "damaged" / "shards").iterdir():
        shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(sg.errors.DamagedPackError):
        sg.load_model(tmp_path / "damaged").predict(NEW, on_error="null")


@pytest.mark.parametrize(
    ("bad", "most_calls"), [([], 1), ([700], 35), (range(1024), 1034), (range(0, 1024, 2), 1600)]
)
def test_the_search_answers_each_row_once_in_few_calls(bad, most_calls):
    is_bad, calls = np.isin(np.arange(1024), bad), []

    def accepts(span):
        calls.append(span)
        return not is_bad[span].any()

    assert refused_positions(slice(0, 1024), accepts) == list(bad)
    answered = [i for span in calls if not is_bad[span].any() for i in range(span.start, span.stop)]
    assert answered == np.flatnonzero(~is_bad).tolist()
    assert len(calls) <= most_calls


def test_a_released_pack_gets_the_param_when_it_is_logged_again():
    old = sg.load_model(Path(__file__).parents[1] / "packs" / "v1" / "linear")
    signature = mlflow.models.get_model_info(sg.log_model(old).model_uri).signature
    assert {param.name: param.default for param in signature.params}["on_error"] == "error"


@pytest.mark.core
@pytest.mark.usefixtures("tiny_batches")
def test_spark_gives_true_nulls(spark, tmp_path):
    models = fit_each(KNOWN, SVR())
    model, df = saved(models, tmp_path / "pack"), to_spark(spark, NEW.reset_index(), tmp_path)
    udf = mlflow.pyfunc.spark_udf(spark, str(tmp_path / "pack"), params={"on_error": "null"})
    by_udf = df.withColumn("prediction", udf(F.struct("store", *FEATURES)))
    for scored in (model.transform(df, on_error="null"), by_udf):
        found = [row.prediction for row in sorted(scored.collect())]
        assert [value is None for value in found] == BAD.tolist()
        assert_close(found, row_by_row(models, NEW))
