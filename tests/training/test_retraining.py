"""``base=``."""

import shutil

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge

import mlflow_spark_groups as sg
from mlflow_spark_groups.training.fingerprints import digest
from tests.support.data import assert_close, fit_each, predict_each, sales, to_spark, trained

pytestmark = pytest.mark.usefixtures("experiment")


def shifted(df, store):
    return df.assign(sales=df.sales + (df.store == store))


@pytest.mark.core
def test_only_new_and_changed_groups_are_refitted_and_the_new_pack_stands_alone(spark, tmp_path):
    df, forest = sales(20, 20), RandomForestRegressor(3)
    first = sg.train(to_spark(spark, df, tmp_path), forest, group_by="store", target="sales")
    before = sg.load_model(first.model_uri).predict(df)
    grown = pd.concat([shifted(df, 3), sales(1).assign(store=50)], ignore_index=True)
    given = to_spark(spark, grown[grown.store != 4], tmp_path).repartition(3)
    model = trained(given, forest, base=first.model_uri)
    assert sg.verify(first.model_uri).ok
    shutil.rmtree(mlflow.get_logged_model(first.model_id).artifact_location)
    assert model.groups.index[model.groups.origin == "fitted"].tolist() == [3, 50] and len(model) == 21
    np.testing.assert_array_equal(model.predict(df)[df.store != 3], before[df.store != 3])
    np.testing.assert_array_equal(
        model.predict(grown), trained(to_spark(spark, grown, tmp_path), forest).predict(grown)
    )


def test_changed_settings_refit_everything():
    base = trained(sales(), Ridge())
    assert set(trained(sales(), Ridge(), base=base).groups.origin) == {"carried"}
    for estimator, options in ((Ridge(alpha=2), {}), (Ridge(), {"test_size": 0.2})):
        assert set(trained(sales(), estimator, base=base, **options).groups.origin) == {"fitted"}


def test_a_function_is_fingerprinted_by_what_it_does():
    def defined(text):
        exec(text, names := {"__name__": "__main__"})
        return digest(names["fit"])

    source = "class Model:\n    def scale(self): return {}\ndef fit(rows): return Model().scale() * FACTOR\nFACTOR = {}"
    assert defined(source.format(1, 2)) == defined("\n\n" + source.format(1, 2))
    assert len({defined(source.format(*values)) for values in ((1, 2), (3, 2), (1, 3))}) == 3


def test_a_delta_is_refused_unless_it_is_meant():
    df, base = sales(), trained(sales(), Ridge())
    week = df[df.store == 2][:19]
    with pytest.raises(sg.GroupsError, match="store=2 has 19 and had 40.*allow_fewer_rows"):
        trained(week, Ridge(), base=base)
    assert_close(
        trained(week, Ridge(), base=base, allow_fewer_rows=True)[2].coef_, fit_each(week, Ridge())[2].coef_
    )


def test_a_failed_refit_keeps_the_earlier_model_and_is_tried_again():
    df = sales(12)
    base, broken = trained(df, Ridge()), df.assign(price=df.price.mask(df.store == 1))
    with pytest.warns(sg.GroupsWarning, match="store=1"):
        model = trained(broken, Ridge(), base=base)
    assert (
        model.groups.loc[1, ["status", "origin"]].tolist() == ["ok", "kept"]
        and "NaN" in model.groups.error[1]
    )
    assert_close(model.predict(df), predict_each(fit_each(df, Ridge()), df))
    assert trained(shifted(df, 1), Ridge(), base=model).groups.origin[1] == "fitted"


def test_a_fallback_is_refitted_only_when_all_its_groups_are_given():
    df = sales().assign(region=lambda d: d.store // 3)
    keys = {"group_by": ["region", "store"]}
    base = trained(df, Ridge(), fallback=True, **keys)
    changed = shifted(shifted(df, 0), 3)
    model = trained(changed[changed.store != 5], Ridge(), base=base, **keys)
    assert dict(zip(model.fallbacks.prefix, model.fallbacks.origin, strict=True)) == {
        (): "carried",
        (0,): "fitted",
        (1,): "carried",
    }
    assert (
        model.fallback(1).intercept_ == base.fallback(1).intercept_
        and model[1, 3].intercept_ != base[1, 3].intercept_
    )


def test_a_base_with_other_features_is_refused():
    with pytest.raises(sg.GroupsError, match="base differs in features"):
        trained(sales(), Ridge(), features=["price"], base=trained(sales(), Ridge()))
