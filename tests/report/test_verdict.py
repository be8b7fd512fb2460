"""The sentences at the top of the page."""

import numpy as np

from mlflow_spark_groups.report import render
from tests.report.tables import groups_table, summary


def top(facts=None, interval=None, **columns):
    table = groups_table(2, test_rows=[30, 10], mae=[2.0, 6.0], **columns)
    return summary(render(table, ["k"], facts or {}, "mae", interval)).replace("&#39;", "'")


def test_own_models_that_lose_are_told_to_pool():
    assert top(parent_mae=[2.5, 0.5], global_mae=[4.0, 4.0]).startswith(
        "Models by k The groups' own models are better than one global model but worse than their parents. "
        "On held-out rows their mae is 3, against 2 for their parents and 4 for one global model. "
        "1 of 2 groups (50%) lose to their parent. Train with pool=True"
    )


def test_a_pooled_pack_gives_its_blend_and_its_coverage():
    text = top(
        {"coverage": "89.4%"}, 0.9, parent_mae=[2.0, 2.0], global_mae=[2.0, 2.0], pooled_mae=[1.0, 3.0]
    )
    assert "own models are worse than one global model." in text
    assert "is better than the own models and one global model. Its mae is 1.5." in text
    assert "The intervals cover 89.4% of held-out rows. They aim at 90%." in text
    assert "pool=True" not in text


def test_nothing_is_claimed_by_a_metric_that_the_global_model_lacks():
    assert "own models" not in top(parent_mae=[2.5, 0.5], global_rmse=[4.0, 4.0])


def test_forecasters_are_set_against_the_naive_forecast():
    assert "1 of 2 series beat the seasonal naive forecast" in top(naive_mae=[3.0, 6.0])
    assert "0 of 1 series beat" in top(naive_mae=[np.nan, 5.0])


def test_training_metrics_are_called_so():
    table = groups_table(2, r2=None, rmse=None, mae=None, train_r2=[0.9, 0.8])
    assert "train_r2 is measured on training rows" in summary(render(table, ["k"], {}))
    assert "training rows" not in top()


def test_the_verdict_says_how_many_groups_it_leaves_out():
    assert "leaves out 1 of 2 groups" in top(parent_mae=[2.5, np.nan], global_mae=[4.0, np.nan])
    assert "leaves out" not in top(parent_mae=[2.5, 0.5], global_mae=[4.0, 4.0])
