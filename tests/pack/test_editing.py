"""`drop` and `merge`. The oracle is what the packs that went in predict, or the estimator fitted by hand."""

import datetime
import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeClassifier

import mlflow_spark_groups as sg
from mlflow_spark_groups.api.model import pack_of
from mlflow_spark_groups.engines.spark import pack_copies
from mlflow_spark_groups.pack import shards
from mlflow_spark_groups.pack.reader import Pack
from tests.support.data import FEATURES, assert_close, fit_each, predict_each, sales, saved, to_spark, trained

pytestmark = pytest.mark.usefixtures("experiment")
KEPT = Path(__file__).parents[1] / "packs"
KEYS = ["region", "store"]


def regional(seed=0):
    return sales(seed=seed).assign(region=lambda d: np.where(d.store < 3, "east", "west"))


def stored(model, path):
    sg.save_model(model, path)
    assert sg.verify(path).ok
    return sg.load_model(path)


def contents(folder):
    """Every file's bytes, with those of Parquet files unpacked."""
    found = []
    for path in filter(Path.is_file, folder.rglob("*")):
        found.append(data := path.read_bytes())
        if data.startswith(b"PAR1"):
            found.append(repr(pq.read_table(io.BytesIO(data)).to_pylist()).encode())
    return b"".join(found)


def test_a_chain_of_edits_scores_logs_and_serves_as_a_base(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK", 1500)  # so that edits empty some blocks and thin others
    df, options = regional(), {"group_by": KEYS, "test_size": 0.25, "fallback": True}
    old, new = trained(df, Ridge(), **options), trained(df, SVR(), **options)
    with monkeypatch.context() as patch:
        patch.setattr(Pack, "read_block", None)  # an edit reads no model
        promoted = old.merge(new, keys=[("east", 1), ("west", 3), ("west", 4)])
        edited = promoted.merge(old, keys=("west", 4)).drop([("east", 0)])

    rows = pd.concat([df, df[:5].assign(store=99), df[:5].assign(region="north")], ignore_index=True)
    as_unseen = rows.assign(store=rows.store.replace(0, 99))
    is_new = rows.store.isin([1, 3]) & (rows.region != "north")
    expected = np.where(is_new, new.predict(rows), old.predict(as_unseen))
    table = pd.concat([new.groups.loc[[("east", 1), ("west", 3)]], old.groups.iloc[[2, 4, 5]]]).sort_index()
    for model in (edited, stored(edited, tmp_path / "pack")):
        assert_close(model.predict(rows), expected)
        assert_close(model.predict(rows[-7:]), expected[-7:])  # few keys are found page by page
        pd.testing.assert_frame_equal(model.groups, table, check_dtype=False)
        assert len(model) == 5 and ("east", 0) not in model and isinstance(model["east", 1], SVR)
    assert len(old) == 6

    again = trained(df[df.store > 0], Ridge(), base=edited, **options)
    assert again.groups.origin.tolist() == ["fitted", "carried", "fitted", "carried", "carried"]


def test_a_union_brings_the_other_regions_fallbacks_and_a_promotion_brings_none():
    df, options = regional(), {"group_by": KEYS, "fallback": True}
    east, west = (trained(rows, Ridge(), **options) for _, rows in df.groupby("region"))
    unseen = pd.concat([df[:1].assign(store=99, region=region) for region in ("east", "west", "north")])
    union = east.merge(west)
    assert_close(union.predict(df), np.where(df.region == "east", east.predict(df), west.predict(df)))
    assert_close(union.predict(unseen), np.where([1, 0, 1], east.predict(unseen), west.predict(unseen)))
    assert_close(east.merge(west, keys=west.groups.index).predict(unseen), east.predict(unseen))
    everything = trained(df, Ridge(alpha=50), **options)
    assert_close(union.merge(everything).predict(unseen), everything.predict(unseen))


def test_a_group_without_a_model_never_replaces_one():
    df = sales(3)
    old = trained(df[df.store < 2], Ridge())
    noisy = df.assign(sales=df.sales.where(df.store == 0, np.random.default_rng(0).normal(size=len(df))))
    new = trained(noisy, Ridge(), test_size=0.25, gate="r2 > 0.9")
    assert old.merge(new).groups.status.tolist() == ["ok", "ok", "rejected"]
    assert_close(old.merge(new)[1].coef_, old[1].coef_)
    with pytest.raises(
        KeyError, match="no model in the other pack, such as store=1, whose status is rejected"
    ):
        old.merge(new, keys=[0, 1])
    assert new.drop([1]).groups.index.tolist() == [0, 2]
    with pytest.raises(ValueError, match="every group that has a model"):
        new.drop([0])


def test_a_dropped_group_leaves_no_key_label_or_fallback_of_its_own(tmp_path):
    df = sales(3).assign(region=lambda d: np.where(d.store == 0, "a-lone-region", "rest"))
    df["store"] = df.store.map({0: "a-closed-store", 1: "b", 2: "c"})
    df["sales"] = np.where(df.price > 0, "high", np.where(df.region == "rest", "low", "a-rare-label"))
    model = trained(df, DecisionTreeClassifier(), group_by=KEYS)
    with_fallbacks = trained(df, DecisionTreeClassifier(), group_by=KEYS, fallback=True)
    rest, closed = df[df.region == "rest"], ("a-lone-region", "a-closed-store")
    whole = contents(pack_of(model).store.local_path)
    assert all(text.encode() in whole for text in (*closed, "a-rare-label"))

    for left in (model.drop(closed), stored(model.drop(closed), tmp_path / "plain")):
        assert left.classes_.tolist() == ["high", "low"]
        assert_close(left.predict_proba(rest), model.predict_proba(rest)[:, 1:])
    assert not any(text.encode() in contents(tmp_path / "plain") for text in (*closed, "a-rare-label"))
    left = stored(with_fallbacks.drop(closed), tmp_path / "fallbacks")
    assert left.fallbacks.prefix.tolist() == [(), ("rest",)]
    assert not any(text.encode() in contents(tmp_path / "fallbacks") for text in closed)


def test_labels_of_both_packs_get_a_column(tmp_path):
    df = sales(2).assign(sales=lambda d: (d.price > 0) + 2 * d.store)
    models = fit_each(df, LogisticRegression())
    both = saved({1: models[1]}, tmp_path / "b").merge(saved({0: models[0]}, tmp_path / "a"))
    assert both.classes_.tolist() == [0, 1, 2, 3]
    assert both.predict(df).tolist() == predict_each(models, df).tolist()


def test_keys_come_as_users_have_them(tmp_path):
    day, model = datetime.date(2024, 2, 29), fit_each(sales(1), Ridge())[0]
    keys = [(day, None), (day, 2**53), (day, 2**53 + 1), (None, 7)]
    pack = saved(dict.fromkeys(keys, model), tmp_path / "two", group_by=["day", "code"])
    groups = pack.groups.iloc[[1, 3]]
    index, frame = groups.index, groups.reset_index()
    for given in (keys[0:3:2], set(keys[0:3:2]), tuple(keys[0:3:2]), index, list(index), index.swaplevel()):
        assert set(pack.drop(given)) == set(keys[1::2])
    for given in (groups, frame, frame[["code", "day"]], pd.concat([frame, frame])):
        assert set(pack.drop(given)) == set(keys[1::2])
    assert len(pack.drop([])) == len(pack.merge(pack, keys=index[:0])) == 4

    pack = saved(dict.fromkeys(["007", "7", "ab", None], model), tmp_path / "one")
    for given in (
        "ab",
        ["ab"],
        ("ab",),
        [("ab",)],
        np.array(["ab"]),
        pd.Series(["ab"]),
        pack.groups.index[3:],
    ):
        assert set(pack.drop(given)) == {"007", "7", None}
    assert set(pack.drop(pack.groups.index[:2])) == {"7", "ab"}
    for given, message in [
        (["7", "07", "8"], "2 of the keys are not groups of this pack, such as store='07'"),
        ([7], "holds integers"),
        ([("7", 1)], r"has 2 value\(s\), and the key columns are \['store'\]"),
        (pd.DataFrame({"stor": ["7"]}), "no column 'store'"),
    ]:
        with pytest.raises(sg.GroupsError, match=message):
            pack.drop(given)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_by": "shop"}, "differ in keys"),
        ({"features": ["promo", "price"]}, "differ in features"),
        ({"scoring_only": True}, "differ in scoring_only"),
        ({"predict": lambda model, rows: rows.price}, "differ in a predict function"),
        (
            {"models": fit_each(sales(1).assign(sales=lambda d: d.price > 0), LogisticRegression())},
            "classifiers",
        ),
        ({"order_by": "price", "first": {"order_by": "promo"}}, "order_by was"),
        (
            {"predict": lambda m, rows: rows.price, "first": {"predict": lambda m, rows: rows.promo}},
            "function ch",
        ),
    ],
)
def test_packs_that_are_called_differently_are_refused(change, message, tmp_path):
    change = {"models": fit_each(sales(1), Ridge())} | change
    first = saved(fit_each(sales(1), Ridge()), tmp_path / "a", **change.pop("first", {}))
    second = saved(path=tmp_path / "b", **change)
    for one, other in ((first, second), (second, first)):
        with pytest.raises(ValueError, match=message):
            one.merge(other)


def test_a_column_keeps_the_type_that_the_models_mind():
    df = sales(2).assign(promo=lambda d: (3 * d.promo).astype(int))
    compiled, pickled = (
        trained(df[df.store == 0], Ridge()),
        trained(df[df.store == 1].astype({"promo": float}), SVR()),
    )
    expected = np.where(df.store == 0, *(pack.predict(df, on_unknown="null") for pack in (compiled, pickled)))
    assert_close(compiled.merge(pickled).predict(df), expected)
    with pytest.raises(ValueError, match="the column 'promo' was"):
        trained(df, SVR()).merge(pickled)


def test_each_model_keeps_its_own_version_of_the_users_code(tmp_path):
    def version(text):
        names = {}
        exec(f"class Model:\n    def predict(self, rows):\n        return {text}", names)
        names["Model"].__module__ = "__main__"
        return dict.fromkeys([0, 1], names["Model"]())

    df, options = sales(2), {"features": FEATURES, "predict": lambda model, rows: 2 * model.predict(rows)}
    old = saved(version("rows.price + 0 * len('only-in-old')"), tmp_path / "old", **options)
    new = saved(version("rows.promo"), tmp_path / "new", **options)
    merged = old.merge(tmp_path / "new", keys=[1])
    for model in (merged, stored(merged, tmp_path / "both")):
        assert_close(model.predict(df), 2 * df.price.where(df.store == 0, df.promo))
    stored(sg.load_model(tmp_path / "both").drop(0), tmp_path / "left")
    assert b"only-in-old" in contents(tmp_path / "both") and b"only-in-old" not in contents(tmp_path / "left")
    assert_close(sg.load_model(tmp_path / "left").predict(df[df.store == 1]), new.predict(df[df.store == 1]))


def test_formats_mix(tmp_path):
    df, first, second = sales(2), sg.load_model(KEPT / "v1/forest"), sg.load_model(KEPT / "v2/lightgbm")
    merged = first.merge(second, keys=[1])
    for model in (merged, stored(merged, tmp_path / "pack")):
        assert_close(model.predict(df), np.where(df.store == 0, first.predict(df), second.predict(df)))
    function = sg.load_model(KEPT / "v1/function")
    rejoined = stored(function.drop(0), tmp_path / "function").merge(function)
    assert_close(rejoined.predict(df), df.price * (2 + df.store))


@pytest.mark.core
def test_two_versions_are_scored_side_by_side(spark, tmp_path):
    df = sales(2)
    old, new = trained(df[df.store == 0], Ridge(), fallback=True), trained(df, Ridge(), fallback=True)
    on_spark = new.transform(old.transform(to_spark(spark, df, tmp_path), output_col="a"), output_col="b")
    for both in (new.transform(old.transform(df, output_col="a"), output_col="b"), on_spark.toPandas()):
        assert list(both) == [*df, "a", "model_level", "b", "b_level"]
        assert both.model_level.tolist() == (1 - both.store).tolist() and set(both.b_level) == {1}
        assert_close(both[["a", "b"]], np.c_[old.predict(both), new.predict(both)])
    with pytest.raises(ValueError, match=r"already has a column 'model_level'.*output_col"):
        new.transform(old.transform(df, output_col="a"))


@pytest.mark.core
def test_spark_scores_an_edited_pack_from_sent_copies(spark, monkeypatch, tmp_path):
    monkeypatch.setattr(pack_copies, "_reachable", lambda spark, pack: False)
    df = sales()
    lines, machines = fit_each(df, Ridge()), fit_each(df, SVR())
    old, new = saved(lines, tmp_path / "old"), saved(machines, tmp_path / "new")
    rows = to_spark(spark, df, tmp_path)
    edited = old.merge(new, keys=[1, 4]).drop(rows.where("store = 0"))
    scored = edited.transform(rows.where("store > 0"))
    for name in ("old", "new"):
        shutil.rmtree(tmp_path / name)
    result, models = scored.toPandas(), lines | {key: machines[key] for key in (1, 4)}
    assert_close(result.prediction, predict_each(models, result))
    intercepts = edited.apply(lambda model: np.sum(model.intercept_), spark=spark).value
    assert intercepts.to_dict() == {key: np.sum(models[key].intercept_) for key in range(1, 6)}


def test_a_key_may_be_named_like_a_column_of_the_groups_table():
    model = trained(sales().rename(columns={"store": "origin"}), Ridge(), group_by="origin")
    assert list(model.drop(model.groups.iloc[1:])) == [model.groups.index[0]]


def test_a_merged_pack_claims_no_coverage():
    model = trained(sales(), Ridge(), test_size=0.5, interval=0.8)
    assert "coverage" in pack_of(model).manifest.facts
    assert "coverage" not in pack_of(model.merge(model)).manifest.facts
