"""A row never reaches another group's model."""

import datetime as dt
from decimal import Decimal

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import functions as F
from sklearn.linear_model import LinearRegression, Ridge

import mlflow_spark_groups as sg
from mlflow_spark_groups.pack import groups_table
from tests.support.data import saved, trained

pytestmark = pytest.mark.core
UTC = dt.UTC
KINDS = [
    st.one_of(st.integers(-3, 3), st.integers(2**53 - 1, 2**53 + 2), st.integers(-(2**63), 2**63 - 1)),
    st.one_of(
        st.sampled_from(["", "7", "007", "a", "A", "a ", "é", "e\u0301", "None", "\0"]), st.text(max_size=3)
    ),
    st.booleans(),
    st.dates(),
    st.datetimes(dt.datetime(1700, 1, 1), dt.datetime(2200, 1, 1)),
    st.datetimes(dt.datetime(1700, 1, 1), dt.datetime(2200, 1, 1), timezones=st.just(UTC)),
    st.decimals(-5, 5, places=2),
]


def constant(value):
    return LinearRegression().fit(pd.DataFrame({"x": [0.0]}), [float(value)])


def numbered(keys, path, **options):
    return saved({key: constant(i) for i, key in enumerate(keys)}, path, **options)


@st.composite
def key_sets(draw):
    kinds = draw(st.lists(st.sampled_from(KINDS), min_size=1, max_size=3))
    first = draw(st.tuples(*kinds))
    others = draw(st.lists(st.tuples(*(st.none() | kind for kind in kinds)), max_size=14))
    return list(dict.fromkeys([first, *others]))


@given(key_sets())
def test_each_key_finds_its_own_model_and_no_other(tmp_path_factory, keys):
    names, known = [f"k{i}" for i in range(len(keys[0]))], keys[::2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups_table, "PAGE", 2)
        model = numbered(known, tmp_path_factory.mktemp("keys"), group_by=names)
    expected = np.array([i / 2 if i % 2 == 0 else np.nan for i in range(len(keys))])
    frame = pd.DataFrame(keys, columns=names, dtype=object).assign(x=0.0)
    many = pd.concat([frame] * 9)  # past a few rows, the whole index is used instead of its pages
    np.testing.assert_array_equal(model.predict(many, on_unknown="null"), np.tile(expected, 9))
    np.testing.assert_array_equal(model.predict(frame[:8], on_unknown="null"), expected[:8])
    assert [key in model for key in keys] == [i % 2 == 0 for i in range(len(keys))]
    assert [key if len(names) > 1 else (key,) for key in model] == known
    assert len(model.groups) == len(model) == len(known)


def test_one_key_in_many_spellings(tmp_path):
    model = numbered([None, 7, 2**53, 2**53 + 1], tmp_path / "integers")
    for seven in (7, 7.0, np.int32(7), np.float32(7), Decimal("7.00")):
        assert model[seven].intercept_ == 1
    for dtype in ("int8", "uint64", "float32", "Int64", "category", "int32[pyarrow]", object):
        assert model.predict(pd.DataFrame({"store": pd.Series([7], dtype=dtype), "x": 0.0})) == [1]
    assert [model[key].intercept_ for key in (None, np.nan, pd.NA, 2**53, 2**53 + 1)] == [0, 0, 0, 2, 3]
    assert not any(key in model for key in ("7", 7.5, True, float(2**53), (7, 7), [7], 2**70))
    assert model.groups.index.dropna().tolist() == [7, 2**53, 2**53 + 1]
    by_day = numbered([dt.date(2024, 5, 1)], tmp_path / "dates")
    assert pd.Timestamp("2024-05-01") in by_day and pd.Timestamp("2024-05-01 00:01") not in by_day


@pytest.mark.parametrize(
    ("keys", "column", "message"),
    [
        ([7], ["7"], "holds text .* keys are integers"),
        (["7"], [7], "holds integers .* keys are text"),
        ([1], [True], "holds booleans"),
        ([7], [7.5], "cannot hold exactly"),
        ([7], [7, "7"], "mixes types"),
        ([1], np.array([1.0, True], object), "mixes types"),
        ([2**53], [float(2**53), np.nan], "use transform"),
        ([2**24], np.float32([2**24]), "too large for a float"),
        ([dt.date(2024, 1, 1)], np.array([dt.date(2024, 1, 1), dt.datetime(2024, 1, 1, 5)]), "mixes types"),
        ([dt.datetime(2024, 1, 1, tzinfo=UTC)], [dt.datetime(2024, 1, 1)], "without a zone"),
    ],
)
def test_a_key_of_another_type_is_an_error_and_not_an_unknown_key(tmp_path, keys, column, message):
    with pytest.raises(sg.GroupsError, match=message):
        numbered(keys, tmp_path / "pack").predict(
            pd.DataFrame({"store": column, "x": 0.0}), on_unknown="null"
        )


def test_a_key_given_twice_is_refused(tmp_path):
    with pytest.raises(sg.GroupsError, match="two models for the group store=7"):
        saved([(7, constant(0)), (7.0, constant(1))], tmp_path / "pack")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def in_new_york(spark):
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    yield
    spark.conf.unset("spark.sql.session.timeZone")


def rows_of(spark, names, values):
    listed = ", ".join(f"({value}, {i}D)" for i, value in enumerate(values))
    return spark.sql(f"select *, 0D as x from values {listed} as t({', '.join(names)}, sales)")


def test_every_key_type_on_spark(spark, experiment, in_new_york):
    names = ["i", "s", "b", "d", "t", "n", "m", "f"]
    first = [
        "7",
        "'a'",
        "true",
        "date'2024-01-01'",
        "timestamp'2024-06-01 12:00:00Z'",
        "timestamp_ntz'2024-06-01 12:00:00'",
        "1.50BD",
        "0D",
    ]
    second = [
        "8",
        "'A'",
        "false",
        "date'2024-01-02'",
        "timestamp'2024-06-01 08:00:00Z'",
        "timestamp_ntz'2024-06-01 08:00:00'",
        "1.05BD",
        "1D",
    ]
    changed = [
        [*first[:i], value, *first[i + 1 :]] for i in range(len(names)) for value in ("null", second[i])
    ]
    df = rows_of(spark, names, [", ".join(key) for key in [first, *changed]])
    info = sg.train(df, Ridge(), group_by=names, target="sales")
    udf = mlflow.pyfunc.spark_udf(spark, info.model_uri)
    scored = sg.load_model(info.model_uri).transform(df).withColumn("by_udf", udf(F.struct(*names, "x")))
    assert sorted(scored.select("sales", "prediction", "by_udf").collect()) == [(i, i, i) for i in range(17)]


@pytest.mark.parametrize(
    "keys",
    [
        ["9007199254740992L", "9007199254740993L", "null"],
        ["timestamp'2024-11-03 05:30:00Z'", "timestamp'2024-11-03 06:30:00Z'"],  # both are 01:30 in New York
    ],
)
def test_spark_udf_refuses_a_key_that_lost_its_identity_and_transform_keeps_it(
    spark, experiment, in_new_york, keys
):
    df = rows_of(spark, ["store"], keys).coalesce(1)
    info = sg.train(df, Ridge(), group_by="store", target="sales")
    assert all(row.sales == row.prediction for row in sg.load_model(info.model_uri).transform(df).collect())
    with pytest.raises(Exception, match="transform"):
        df.select(mlflow.pyfunc.spark_udf(spark, info.model_uri)(F.struct("store", "x"))).collect()


def test_fractional_keys_do_not_train(experiment):
    with pytest.raises(sg.GroupsError, match="'store' .* cannot hold exactly"):
        trained(pd.DataFrame({"store": [0.5], "x": 0.0, "sales": 1.0}), Ridge())
