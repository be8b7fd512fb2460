"""The charts."""

import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_spark_groups.report import render
from tests.report.tables import groups_table


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(st.lists(st.tuples(st.none() | st.floats(), st.integers(0, 10**10)), max_size=12))
def test_any_scores_give_finite_charts(groups):
    scores = pa.array([score for score, _ in groups], pa.float64())
    rows = pa.array([rows for _, rows in groups], pa.int64())
    page = render(groups_table(len(groups), r2=scores, rows=rows), ["k"], {})["report.html"].decode()
    charts = re.findall("<svg.*?</svg>", page, re.DOTALL)
    assert bool(charts) == (np.isfinite(scores.to_numpy(zero_copy_only=False)).sum() > 1)
    assert not re.search("nan|inf", "".join(charts))
