"""`train`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import mlflow
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.models.model import ModelInfo

from mlflow_spark_groups import masking
from mlflow_spark_groups.api.argument_types import (
    Hook,
    Location,
    OnUnknown,
    Precision,
    Predict,
    Requirements,
    Shapes,
)
from mlflow_spark_groups.api.model import GroupedModel, pack_of, uri_of
from mlflow_spark_groups.columns.names import Names
from mlflow_spark_groups.engines import engine_for
from mlflow_spark_groups.engines.engine import Frame
from mlflow_spark_groups.evaluation.metrics import MetricFunction, MetricsOption
from mlflow_spark_groups.flavor import saving
from mlflow_spark_groups.internals.mlflow import disable_autologging
from mlflow_spark_groups.pack.code import archives
from mlflow_spark_groups.training import isolation, summary
from mlflow_spark_groups.training.checkpoint import Checkpoint
from mlflow_spark_groups.training.failures import keeping_exceptions
from mlflow_spark_groups.training.job import plan
from mlflow_spark_groups.training.levels import fit_levels
from mlflow_spark_groups.training.retraining import Base


def train(
    df: Frame,
    estimator: object,
    *,
    group_by: Names,
    target: Names = None,
    features: Names = None,
    order_by: Names = None,
    weight: str | None = None,
    test_size: float | int | None = None,
    cv: int | None = None,
    metrics: MetricsOption = None,
    select: str | MetricFunction | None = None,
    refit: bool = False,
    gate: str | None = None,
    fallback: bool = False,
    pool: bool = False,
    interval: float | None = None,
    freq: str | int | None = None,
    base: GroupedModel | ModelInfo | Location | None = None,
    allow_fewer_rows: bool = False,
    max_failed: float = 0.1,
    timeout: float | None = None,
    checkpoint: Location | None = None,
    n_jobs: int | None = None,
    max_rows: int | None = None,
    seed: int = 0,
    train_metrics: bool = True,
    progress: bool = True,
    method: str | None = None,
    predict: Predict | None = None,
    whole_groups: bool | None = None,
    on_unknown: OnUnknown | None = None,
    scoring_only: bool = False,
    batch_size: int | None = None,
    input_shapes: Shapes | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    preprocess: Hook | None = None,
    postprocess: Hook | None = None,
    code_paths: Sequence[Location] | None = None,
    pip_requirements: Requirements | None = None,
    extra_pip_requirements: Requirements | None = None,
    conda_env: dict[str, Any] | str | None = None,
    input_example: pd.DataFrame | None = None,
    signature: ModelSignature | None = None,
    metadata: dict[str, Any] | None = None,
    name: str = "model",
    registered_model_name: str | None = None,
    tags: dict[str, Any] | None = None,
    params: dict[str, Any] | None = None,
    **mlflow_options: Any,
) -> ModelInfo:
    """Fit one model per group, and log them all as one MLflow model.

    Parameters
    ----------
    df : Spark or pandas DataFrame
    estimator : estimator, dict of named estimators, or function
        A scikit-learn-compatible or Spark ML estimator; a forecaster of statsforecast, Prophet or sktime;
        candidates, of which each group keeps the best on its held-out rows; or a function from a group's
        rows (a pandas DataFrame) to a fitted model.
    group_by : str or list of str
        The key columns.
    target, features : str or list of str, optional
        ``features`` defaults to the columns that have no other role, or for forecasters to none.
        A function needs no target.
    order_by : str or list of str, optional
        The order of a group's rows. Without it, pandas rows keep theirs and Spark rows are ordered by a
        hash of their values. For forecasters, the time column.
    weight : str, optional
        A column of sample weights, for the fit and the metrics.
    test_size : float or int, optional
        The share of each group, or the number of its rows, to hold out for the metrics: the last rows under
        ``order_by``, else a seeded draw.
    cv : int, optional
        Measure on this many held-out sets together, and fit the stored model on all rows. With ``order_by``
        they are the last windows of ``test_size``, each predicted from the rows before it. Otherwise they
        are seeded folds.
    metrics : str, list or dict, optional
        More metrics: ``wape``, ``mape``, ``smape``, ``bias``, ``log_loss`` and ``roc_auc``, or a dict from
        a name to ``f(y_true, y_pred)``.
    select : str or function, optional
        The metric that picks a candidate, and that pooling minimises: ``rmse`` or ``accuracy`` by default.
        A function is a loss.
    freq : str or int, optional
        For forecasters: the step of the series, as in pandas. By default it is inferred.
    refit : bool
        After measuring, fit the stored model on all rows.
    gate : str, optional
        A condition on held-out metrics, such as ``"r2 > 0.75"``. A group that misses it is rejected.
    fallback : bool
        Also fit each prefix of the key, down to a global model, to answer for keys that have no model.
    pool : bool
        Blend each model with its parent's prediction, by a weight learned on held-out rows. Implies ``fallback``.
    interval : float, optional
        A coverage such as 0.9. ``transform`` and pyfunc then add ``prediction_lower`` and ``prediction_upper``.
    base : model URI or GroupedModel, optional
        An earlier pack. Only groups that are new, or whose rows or settings changed, are fitted.
    allow_fewer_rows : bool
        With ``base``, accept a group that has under half of its earlier rows.
    max_failed : float
        The share of groups that may fail before the job does.
    timeout : float, optional
        Seconds for one group's fit. A group that runs over is failed.
    checkpoint : str or Path, optional
        A folder or URI that keeps finished groups until the job succeeds. The same call again skips them.
    n_jobs : int, optional
        Processes that fit a pandas frame, as in scikit-learn: -1 is every core. By default, this one alone.
    max_rows : int, optional
        Fit a larger group on a seeded sample of this many rows.
    seed : int
        For draws, and for each ``random_state`` that is not set.
    train_metrics : bool
        Without ``test_size`` or ``cv``, measure each model on its training rows.
    progress : bool
        Show a progress bar.
    method, predict, whole_groups, on_unknown, scoring_only
        How the models are called. These and all later arguments are as in :func:`log_model`.

    Returns
    -------
    mlflow.models.model.ModelInfo

    Examples
    --------
    >>> info = train(sales, RandomForestRegressor(), group_by="store", target="units")  # doctest: +SKIP
    """
    saving.check_arguments(arguments := dict(locals()))
    with archives.named(archives.archive(code_paths) if code_paths else None), disable_autologging():
        engine = engine_for(df)
        job = plan(engine, arguments)
        isolation.start_early(job.processes)
        earlier = None if base is None else pack_of(base)
        retrained = Base.open(earlier, engine, job, allow_fewer_rows) if earlier else None
        facts = summary.facts(
            job, uri_of(base) if earlier else None, bool(retrained and retrained.has_fallbacks)
        )
        saved = None if checkpoint is None else Checkpoint(os.fspath(checkpoint), job)
        with nullcontext() if mlflow.active_run() or mlflow_options.get("run_id") else mlflow.start_run():
            with saving.pending_model(arguments, facts | masking.mask(params or {})) as (model, store):
                with keeping_exceptions():
                    builder, spec, figures = fit_levels(engine, job, retrained, store, saved)
                facts |= {name: f"{value:.1%}" for name, value in figures.items()}
                pack, groups = builder.commit(store, spec, job.calling.functions, facts, earlier)
                info = saving.log(model, pack, groups, arguments)
            mlflow.log_metrics(
                summary.metrics(groups, spec) | figures, model_id=info.model_id, run_id=info.run_id
            )
            info = saving.register(info, arguments)
    if saved:
        saved.remove()
    return info
