"""A model moves to a new pack only if it will be called as it was."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import mlflow_spark_groups as sg
from tests.support.data import FEATURES, assert_close, sales, to_spark, trained
from tests.support.recording import Recording

pytestmark = pytest.mark.usefixtures("experiment")
PLAIN = {"predict": lambda model, rows: model.predict(rows[FEATURES])}
DOUBLED = {"predict": lambda model, rows: 2 * model.predict(rows[FEATURES])}


def fit(rows):
    return Ridge().fit(rows[FEATURES], rows.sales)


@pytest.mark.parametrize(
    ("before", "now", "cause"),
    [
        ((fit, PLAIN), (fit, DOUBLED), "function changed"),
        (
            (DecisionTreeRegressor(), {}),
            (DecisionTreeRegressor(), {"method": "apply"}),
            "method was 'predict'",
        ),
        ((Ridge(), {}), (LogisticRegression(), {}), "has classifiers"),
        ((Ridge(), {}), (Ridge(), {"fallback": True}), "new fallbacks would not see"),
    ],
)
def test_a_change_needs_the_rows_of_every_group(before, now, cause):
    df = sales(3).assign(sales=lambda d: (d.price > 0) * 1)
    base = trained(df, before[0], **before[1])
    with pytest.raises(sg.GroupsError, match=f"lacks 1 of base's groups, such as store=2.*{cause}"):
        trained(df[df.store < 2], now[0], base=base, **now[1])
    assert_close(
        trained(df, now[0], base=base, **now[1]).predict(df), trained(df, now[0], **now[1]).predict(df)
    )


@pytest.mark.core
def test_the_same_function_carries_and_a_fit_function_of_another_task_does_not(spark, tmp_path):
    df = sales(3)
    base = trained(df, fit, **PLAIN)
    assert_close(trained(df[df.store < 2], fit, base=base, **PLAIN).predict(df), base.predict(df))
    with pytest.raises(sg.GroupsError, match="lacks 1 of base's groups, such as store=2"):
        trained(to_spark(spark, df[df.store < 2], tmp_path), fit, base=base, **DOUBLED)
    with pytest.raises(sg.GroupsError, match="has classifiers"):
        trained(
            df[df.store < 2],
            lambda r: LogisticRegression().fit(r[FEATURES], r.sales > 0),
            base=trained(df, fit),
        )


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ([10, 20], pd.Categorical([10, 20])),
        (pd.Categorical(["a", "b"]), pd.Categorical(["a", "b"], ["b", "a"])),
        ([10, 20], [10.0, 20.0]),
        (times := pd.date_range("2024", periods=2, tz="UTC"), times.tz_convert("Asia/Tokyo")),
    ],
)
def test_another_type_or_zone_refits(before, now):
    def rows(values):
        return pd.concat([pd.DataFrame({"store": store, "x": values, "sales": [1.0, 2]}) for store in (1, 2)])

    base = trained(rows(before), Recording())
    model = trained(rows(now), Recording(), base=base)
    assert set(model.groups.origin) == {"fitted"} and model.predict(rows(now)).tolist() == [1, 2, 1, 2]
    with pytest.raises(sg.GroupsError, match="cannot be carried, because the column 'x'"):
        trained(rows(now)[:2], Recording(), base=base)


def test_a_refit_that_misses_the_gate_keeps_the_model_and_the_warning_counts_what_stayed():
    df, options = sales(), {"test_size": 0.25, "gate": "r2 > 0.5", "fallback": True}
    first = sg.train(df, Ridge(), group_by="store", target="sales", **options)
    noise = df[df.store == 3].assign(sales=np.random.default_rng(0).normal(size=40))
    with pytest.warns(sg.GroupsWarning) as caught:
        second = sg.train(noise, Ridge(), group_by="store", target="sales", base=first.model_uri, **options)
    (message,) = (str(w.message) for w in caught if w.category is sg.GroupsWarning)
    assert "1 groups keep their model" in message and "1 fallbacks were carried" in message
    model = sg.load_model(second.model_uri)
    assert model.groups.origin[3] == "kept" and "Missed the gate" in model.groups.error[3]
    assert_close(model.predict(df), sg.load_model(first.model_uri).predict(df))
    assert mlflow.get_logged_model(second.model_id).params["base"] == first.model_uri


def test_a_model_taken_from_a_pack_is_logged_as_it_was_called():
    df = sales(3)
    pack = trained(df, fit, **DOUBLED)
    with pytest.raises(sg.GroupsError, match="calls them through its own functions"):
        sg.log_model({1: pack[1]}, group_by="store")
    again = sg.load_model(sg.log_model(dict(pack), group_by="store", **DOUBLED).model_uri)
    assert_close(again.predict(df), pack.predict(df))

    sized = df.assign(size=pd.Categorical(np.resize(list("SML"), len(df)), list("SML")))
    pack = trained(sized, Recording())
    again = sg.load_model(sg.log_model(dict(pack), group_by="store").model_uri)
    assert_close(again.predict(sized.astype({"size": str})), df.sales)
    other = trained(df.astype({"price": "float32"}), SVR())
    with pytest.raises(sg.GroupsError, match="different types of 'price'"):
        sg.log_model({1: trained(df, SVR())[1], 2: other[2]}, group_by="store")
