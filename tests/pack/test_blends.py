"""A pooled group keeps the parents that it was blended with, through every way of moving it."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVR

import mlflow_spark_groups as sg
from mlflow_spark_groups.api.model import pack_of
from mlflow_spark_groups.engines.pandas import PandasEngine
from tests.support.data import FEATURES, assert_close, sales, trained

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment")]
OPTIONS = {"group_by": ["region", "store"], "features": FEATURES, "test_size": 0.4, "pool": True}
GROUPS, FALLBACKS = 12, 3


def alike(seed):
    """Small, noisy stores with one slope, so that every level leans on its parent."""
    df = sales(GROUPS, 15, seed)
    return df.assign(
        region=df.store % 2, sales=df.price + np.random.default_rng(seed + 9).normal(size=len(df))
    )


def pooled(df, estimator, **options):
    model = trained(df, estimator, **OPTIONS | options)
    assert (model.groups.own_weight < 1).all() and (model.fallbacks.own_weight[1:] < 1).all()
    return model


def entries(model):
    pack = pack_of(model)
    assert pack.manifest.counts["entries"] == pack.block_starts[-1]
    return pack.block_starts[-1]


def logged(model, **options):
    return sg.load_model(sg.log_model(model, **options).model_uri)


def test_promoted_groups_bring_their_parents_once_and_take_them_away_again():
    df = alike(0)
    old, new = pooled(df, Ridge(), interval=0.8), pooled(alike(1), SVR(kernel="linear"), interval=0.8)
    rows = pd.concat([df, df[:9].assign(store=99)], ignore_index=True)
    before, after = old.transform(rows), new.transform(rows)
    promoted = old.merge(new, keys=[(0, 2), (0, 4)])
    for model in (promoted, stored := logged(promoted)):
        pd.testing.assert_frame_equal(
            model.transform(rows), before.mask(rows.store.isin([2, 4]), after, axis=0)
        )
        assert entries(model) == GROUPS + FALLBACKS + 2  # region 0's model and the global one
        assert pack_of(model).manifest.counts["compiled"] == GROUPS + FALLBACKS - 2
    assert entries(promoted.merge(old, keys=[(0, 2), (0, 4)])) == GROUPS + FALLBACKS
    assert entries(stored.drop((0, 2))) == GROUPS + FALLBACKS + 1
    left, rest = logged(stored.drop([(0, 2), (0, 4)]), scoring_only=True), ~rows.store.isin([2, 4])
    assert entries(left) == GROUPS + FALLBACKS - 2
    pd.testing.assert_frame_equal(left.transform(rows[rest]), before[rest])
    with pytest.raises(ValueError, match=r"interval was None and is 0\.8"):
        old.merge(trained(df, Ridge(), **OPTIONS))


def test_blended_probabilities_survive_a_merge_into_a_pack_without_fallbacks():
    df = alike(0).assign(sales=lambda d: np.where(d.sales > 0, "up", "down"))
    plain = trained(df, LogisticRegression(), **OPTIONS | {"pool": False})
    blended = trained(df, LogisticRegression(), select="log_loss", **OPTIONS)
    merged = logged(plain.merge(blended, keys=[(1, 1)]))
    assert merged.fallbacks.empty and merged.groups.own_weight[1, 1] < 1
    expected = np.where(
        (df.store == 1).to_numpy()[:, None], blended.predict_proba(df), plain.predict_proba(df)
    )
    assert_close(merged.predict_proba(df), expected)


def test_carried_groups_keep_their_parents_when_the_fallbacks_are_refitted(monkeypatch):
    def in_many_tasks(engine, work, table, store, label):
        return [work(table[start : start + 2], store.put) for start in range(0, len(table), 2)]

    monkeypatch.setattr(PandasEngine, "map_parts", in_many_tasks)
    df = alike(0)
    first = pooled(df, Ridge())
    base = first.merge(pooled(alike(1), Ridge()), keys=[(1, 1), (1, 11)])
    # Store 0 has changed, so region 0's fallback is refitted. Region 1 is absent.
    changed = df[df.region == 0].assign(sales=lambda d: d.sales + (d.store == 0))
    second = trained(changed, Ridge(), base=base, **OPTIONS)
    assert second.fallbacks.origin.tolist() == ["carried", "fitted", "carried"]
    rows = pd.concat([df[df.store > 0], df[:9].assign(region=1, store=99)])
    assert_close(second.predict(rows), base.predict(rows))
    assert (
        entries(second) == GROUPS + FALLBACKS + 3
    )  # the other pack's two parents, and region 0's earlier one


def test_what_cannot_hold_a_blend_is_refused(tmp_path):
    df = alike(0)
    model = pooled(df, Ridge())
    with pytest.raises(ValueError, match="blended with their parents"):
        sg.export_joblib(model, tmp_path / "out")
    with pytest.raises(ValueError, match="blended with their parents"):
        sg.export_mleap(model, tmp_path / "out", data=df)
    assert not (tmp_path / "out").exists()
    with pytest.raises(ValueError, match="would now predict alone"):
        sg.log_model(dict(model), group_by=model.group_by)
    alone, rows = logged(dict(model), group_by=model.group_by, method="predict"), df[df.store == 0]
    assert_close(alone.predict(rows), model[0, 0].predict(rows[FEATURES]))
