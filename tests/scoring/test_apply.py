"""`apply`, against the models that were packed."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import mlflow_spark_groups as sg
from tests.support.data import FEATURES, fit_each, sales, saved

pytestmark = pytest.mark.core
MODELS = dict(zip([("b", 2), ("a", None), ("a", 1)], fit_each(sales(3), Ridge()).values(), strict=True))
IN_ORDER = [MODELS[key] for key in [("a", None), ("a", 1), ("b", 2)]]


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return saved(MODELS, tmp_path_factory.mktemp("apply") / "pack", group_by=["region", "store"])


@pytest.mark.parametrize(
    ("function", "row"),
    [
        (lambda m: m.intercept_, lambda m: {"value": m.intercept_}),
        (lambda m: m.solver, lambda m: {"value": "auto"}),
        (lambda m: m.coef_, lambda m: dict(zip(FEATURES, m.coef_, strict=True))),
        (lambda m: m.coef_[None], lambda m: dict(zip(FEATURES, m.coef_, strict=True))),
        (lambda m: [*m.coef_, "x"], lambda m: dict(enumerate([*m.coef_, "x"]))),
        (lambda m: pd.Series(m.coef_, ["p", "q"]), lambda m: {"p": m.coef_[0], "q": m.coef_[1]}),
        (few := lambda m: {"n": 2} | ({"steep": m.coef_[0]} if m.coef_[0] > 2.5 else {}), few),
    ],
)
def test_each_kind_of_result_is_a_row(pack, function, row):
    pd.testing.assert_frame_equal(pack.apply(function), pd.DataFrame(map(row, IN_ORDER), pack.groups.index))


def test_spark_gives_the_same_table_and_names_the_group_that_fails(pack, spark):
    pd.testing.assert_frame_equal(pack.apply(lambda m: m.coef_, spark=spark), pack.apply(lambda m: m.coef_))
    for session in (None, spark):
        with pytest.raises(sg.GroupsError, match="group region='b', store=2: ZeroDivisionError"):
            pack.apply(lambda m: 1 / int(m.coef_[0] > 1.5), spark=session)


def test_what_cannot_be_a_row_is_refused(pack, tmp_path):
    with pytest.raises(sg.GroupsError, match=r"table of shape \(2, 2\).*stack"):
        pack.apply(lambda m: np.eye(2))
    assert pack.apply(lambda m: pd.DataFrame(np.eye(2)).stack()).shape == (3, 4)
    with pytest.raises(sg.GroupsError, match="Pass a function"):
        pack.apply("coef_")
    with pytest.raises(sg.GroupsError, match="Pass a SparkSession"):
        pack.apply(id, spark=True)
    with pytest.raises(sg.GroupsError, match="scoring_only=True"):
        saved({1: IN_ORDER[0]}, tmp_path / "pack", scoring_only=True).apply(id)
