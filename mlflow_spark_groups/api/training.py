"""`train`."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import mlflow
from mlflow.models.model import ModelInfo

from mlflow_spark_groups.api import drafts
from mlflow_spark_groups.api.model import pack_of, uri_of
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.columns.names import Names
from mlflow_spark_groups.engines import pandas
from mlflow_spark_groups.engines.spark import engine as spark
from mlflow_spark_groups.engines.spark import pack_copies
from mlflow_spark_groups.engines.spark.dataframes import ignores_case, is_spark
from mlflow_spark_groups.flavor import saving
from mlflow_spark_groups.internals.mlflow import no_autologging
from mlflow_spark_groups.pack.builder import Draft
from mlflow_spark_groups.pack.code import archives
from mlflow_spark_groups.storage.store import Store
from mlflow_spark_groups.training import levels as outcome
from mlflow_spark_groups.training import masking, retraining, sparkml
from mlflow_spark_groups.training.job import Job, Options, Roles, plan, with_arrays_spread, with_label_kind


def train(
    df: Any,
    estimator: Any,
    *,
    group_by: Names,
    target: Names,
    features: Names = None,
    order_by: Names = None,
    weight: str | None = None,
    test_size: float | None = None,
    refit: bool = False,
    gate: str | None = None,
    fallback: bool = False,
    base: Any = None,
    allow_fewer_rows: bool = False,
    max_failed: float = 0.1,
    max_rows: int | None = None,
    seed: int = 0,
    train_metrics: bool = True,
    on_unknown: str = "error",
    progress: bool = True,
    name: str = "model",
    **arguments: Any,
) -> ModelInfo:
    """Fit one model per group, and log them all as one MLflow model.

    Parameters
    ----------
    df : Spark or pandas DataFrame
    estimator : estimator, dict of named estimators, or function
        A scikit-learn-compatible or Spark ML estimator; candidates, of which each group keeps the best on
        its held-out rows; or a function from a group's rows (a pandas DataFrame) to a fitted model.
    group_by, target, features : str or list of str
        ``features`` defaults to the columns that have no other role. A function needs no target.
    order_by : str or list of str, optional
        The order of a group's rows. Without it, pandas rows keep theirs and Spark rows are ordered by a
        hash of their values.
    weight : str, optional
        A column of sample weights, for the fit and the metrics.
    test_size : float, optional
        The share of each group to hold out for the metrics: the last rows under ``order_by``, else a
        seeded draw. With ``refit``, the stored model is then fitted on all rows.
    gate : str, optional
        A condition on held-out metrics, such as ``"r2 > 0.75"``. A group that misses it is rejected.
    fallback : bool
        Also fit each prefix of the key, down to a global model, to answer for keys that have no model.
    base : model URI or GroupedModel, optional
        An earlier pack. Only groups that are new, or whose rows or settings changed, are fitted.
        A group with under half of its earlier rows stops the job, unless ``allow_fewer_rows``.
    max_failed : float
        The share of groups that may fail before the job does.
    max_rows : int, optional
        Fit a larger group on a seeded sample of this many rows.
    seed : int
        For draws, and for each ``random_state`` that is not set.
    train_metrics : bool
        Without ``test_size``, measure each model on its training rows.
    on_unknown : {"error", "null"}
        What scoring does, by default, with a key that no model answers.
    **arguments
        How the models are called (``method``, ``predict``, ``whole_groups``, ``scoring_only`` and the
        options for networks) and MLflow's usual arguments, all as in :func:`log_model`.

    Returns
    -------
    mlflow.models.model.ModelInfo

    Examples
    --------
    >>> info = train(sales, RandomForestRegressor(), group_by="store", target="units")  # doctest: +SKIP
    """
    driver = spark if is_spark(df) else pandas
    calling, functions = drafts.take_calling(arguments, on_unknown)
    options, logging = saving.split_arguments(arguments, logging=True)
    roles = Roles.assign(
        list(df.columns), group_by, target, features, order_by, weight, driver is spark and ignores_case(df)
    )
    data, schema, dtypes = driver.prepare(df, roles)
    earlier = None if base is None else pack_of(base)
    fitting = Options(test_size, bool(refit), gate, max_rows, seed, bool(train_metrics))
    archive = archives.archive(options.code_paths) if options.code_paths else None
    with archives.named(archive):
        job = plan(schema, dtypes, roles, estimator, fitting, calling, functions, max_failed, bool(fallback))
    job = sparkml.adapt(data, job) if job.fits_on_jvm else with_arrays_spread(data, driver, job)
    job = replace(with_label_kind(data, driver, job), progress=progress, user_code=archive)
    if earlier:
        source = (
            pack_copies.for_executors(df.sparkSession, earlier)
            if driver is spark
            else pack_copies.Source(earlier)
        )
        job = retraining.with_base(data, driver, replace(job, allow_fewer_rows=allow_fewer_rows), source)
    facts, summary = _facts(job) | ({"base": uri_of(base)} if earlier else {}), dict[str, float]()

    def build(store: Store) -> Draft:
        with no_autologging(), archives.named(archive):
            spec, whole = outcome.fit_all(data, driver, replace(job, store=store))
            made = drafts.draft(spec, whole, functions, job.user_code, facts, earlier)
        summary.update(outcome.summary(made.groups, len(job.spec.keys)))
        return made

    logging |= {"name": name, "params": facts | masking.mask(logging.get("params") or {})}
    with nullcontext() if mlflow.active_run() or logging.get("run_id") else mlflow.start_run():
        info = saving.log(build, options, logging)
        mlflow.log_metrics(summary, model_id=info.model_id, run_id=info.run_id)
        return saving.register(info, logging)


def _facts(job: Job) -> dict[str, str]:
    """How the pack was made, for the logged model's parameters and the report."""
    shown = {name: masking.describe(candidate) for name, candidate in job.candidates.items()}
    facts = {
        "estimator": "; ".join(text if name is None else f"{name}: {text}" for name, text in shown.items()),
        "group_by": ", ".join(names(job.spec.keys)),
        "target": ", ".join(job.spec.targets),
        "features": ", ".join(names(job.spec.features)),
        "order_by": ", ".join(job.order_by),
        "weight": job.weight,
        **asdict(job.options),
        "train_metrics": None,
        "fallback": job.fallback,
    }
    return {name: " ".join(str(v).split())[:1000] for name, v in facts.items() if v or name == "seed"}
