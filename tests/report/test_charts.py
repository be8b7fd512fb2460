"""The charts."""

import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_spark_groups.report import render
from tests.report.tables import groups_table, summary


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(st.lists(st.tuples(st.none() | st.floats(), st.integers(0, 10**10)), max_size=12))
def test_any_scores_give_finite_charts(groups):
    scores = pa.array([score for score, _ in groups], pa.float64())
    rows = pa.array([rows for _, rows in groups], pa.int64())
    page = render(groups_table(len(groups), r2=scores, rows=rows, rmse=None, mae=None), ["k"], {})[
        "report.html"
    ].decode()
    charts = re.findall("<svg.*?</svg>", page, re.DOTALL)
    assert bool(charts) == (np.isfinite(scores.to_numpy(zero_copy_only=False)).sum() > 1)
    assert not re.search("nan|inf", "".join(charts))


def test_groups_that_a_base_measured_otherwise_get_charts_of_their_own():
    new, old = [0.5, 0.6, np.nan, None, None, None, None], [None] * 3 + [0.7, 0.8, 0.9, None]
    origin = ["fitted"] * 3 + ["carried", "carried", "kept", "carried"]
    text = summary(render(groups_table(7, r2=new, train_r2=old, origin=origin), ["k"], {}))
    assert "Distribution of r2, for 2 of 7 groups" in text
    assert "3 were measured by train_r2 instead; 2 have no r2" in text
    assert "Distribution of train_r2, for 3 of 7 groups" in text
    assert "carried from base kept: its refit gave no model" in text


def test_the_selected_metric_is_charted_and_a_comparison_never_is():
    table = groups_table(
        3, r2=None, rmse=None, mae=None, parent_wape=[1.0, 2, 3], cost=[1.0, 2, 3], wape=[1.0, 2, 3]
    )
    assert re.findall(r"Distribution of (\w+)", summary(render(table, ["k"], {}))) == ["cost"]
    assert re.findall(r"Distribution of (\w+)", summary(render(table, ["k"], {}, "wape"))) == ["wape"]
