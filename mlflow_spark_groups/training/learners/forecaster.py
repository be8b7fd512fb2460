"""The learner for forecasters of any library."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.evaluation.intervals import half_widths_by_step
from mlflow_spark_groups.evaluation.metrics import Predictions
from mlflow_spark_groups.frameworks.entries import Entry
from mlflow_spark_groups.frameworks.forecaster import FRAMEWORK
from mlflow_spark_groups.frameworks.forecaster.library import Library
from mlflow_spark_groups.frameworks.forecaster.series import Series, SeriesError
from mlflow_spark_groups.frameworks.forecaster.stored import Forecaster, seeded
from mlflow_spark_groups.pack.traits import PREDICTION, Dependence, Traits
from mlflow_spark_groups.training.encoder import Encoder
from mlflow_spark_groups.training.failures import FAILURES, describe_error, time_limit
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners.protocol import Fit, Fitted
from mlflow_spark_groups.training.rows import Rows
from mlflow_spark_groups.training.series_batch import SeriesBatch

_NOT_COMPILED = "forecasters have no compiled form"
_NO_BACKTEST = np.zeros(0)


class ForecasterLearner:
    def __init__(self, estimator: Any, library: Library, job: Job, encoder: Encoder) -> None:
        assert job.forecasting
        self.estimator, self.library, self.job, self.encoder = estimator, library, job, encoder
        self._settings, self._takes_gaps = job.forecasting.settings, library.takes_gaps(estimator)
        self._takes_regressors = bool(job.spec.features) and library.takes_regressors(estimator)
        needs_whole_group = self._takes_regressors and library.reads_earlier_regressors(estimator)
        encoder.predicts_its_past = False
        encoder.traits = Traits(
            (Column(PREDICTION, "double"),),
            method="predict",
            dependence=Dependence.ROWS if needs_whole_group else Dependence.NONE,
        )

    def fit(self, rows: Rows, backtests: list[np.ndarray] | None = None) -> Fitted:
        """``backtests`` are, for each group, the forecasts that earlier fits made for its last rows."""
        batch, backtests = SeriesBatch(rows), backtests or [_NO_BACKTEST] * len(rows)
        return Fitted.of([self._fit_group(batch, *pair) for pair in enumerate(backtests)])

    def _series(self, batch: SeriesBatch, group: int, after: Series | None = None) -> Series:
        series = batch.series(group, self._takes_regressors, after)
        if self._takes_gaps:
            series.require_own_step()
        else:
            series.require_no_gaps(type(self.estimator).__name__)
        return series

    def _fit_group(self, batch: SeriesBatch, group: int, backtest: np.ndarray) -> Fit:
        try:
            series, seed = self._series(batch, group), self._settings.seed
            with time_limit(self.job.timeout), seeded(seed):
                fitted = self._fit_series(series, batch.enough_rows)
                model = Forecaster(
                    self.library, fitted, series, seed, backtest, self._half_widths(series, backtest)
                )
                # Some models fit a series that is too short for them, and then forecast NaN.
                model.predict(
                    np.array([1]), {name: column[-1:] for name, column in series.regressors.items()}
                )
            data = FRAMEWORK.dump(model, None, self.encoder.needs)
        except FAILURES as error:
            return Fit(error=describe_error(error))
        return Fit(Entry(FRAMEWORK.kind, None, (), data, _NOT_COMPILED), model)

    def _fit_series(self, series: Series, enough_rows: int) -> Any:
        try:
            return self.library.fit(self.estimator, series, self._settings)
        except Exception as error:
            if len(series.values) >= enough_rows:
                raise
            remedy = "lower test_size or cv" if self.job.options.holds_out else "leave out such series"
            raise SeriesError(
                f"{type(self.estimator).__name__} could not fit {len(series.values)} rows ({type(error).__name__}: "
                f"{error}). If they are too few, add a simpler candidate, or {remedy}."
            ) from error

    def _half_widths(self, series: Series, backtest: np.ndarray) -> np.ndarray | None:
        if not (coverage := self.job.spec.interval) or self.library.has_intervals(self.estimator):
            return None
        if not len(backtest):
            return _NO_BACKTEST
        windows = self.job.split.held_sizes(np.array([len(series.values)])).ravel()
        origins = np.repeat(series.positions[np.cumsum(windows) - windows - len(backtest) - 1], windows)
        errors = np.abs(series.values[-len(backtest) :] - backtest)
        return half_widths_by_step(errors, series.positions[-len(backtest) :] - origins, coverage)

    def predict(self, fitted: Fitted, rows: Rows) -> Predictions:
        batch, errors = SeriesBatch(rows), {}
        predicted, naive, scales = np.full((3, len(rows.table)), np.nan)
        for group in np.flatnonzero(rows.sizes * ~fitted.errors.astype(bool)).tolist():
            model, span, count = fitted.models[group], rows.span(group), rows.sizes[group]
            try:
                whole = self._series(batch, group, after=model.history)
                steps = whole.positions[-count:] - whole.positions[-count - 1]
                with time_limit(self.job.timeout):
                    predicted[span] = model.predict(
                        steps, {n: x[-count:] for n, x in whole.regressors.items()}
                    )[0]
                naive[span] = model.history.seasonal_naive(model.last + steps, batch.season)
                # A history that never changed, as before a launch, has no scale without the window.
                scales[span] = model.history.scale(batch.season) or whole.scale(batch.season)
            except FAILURES as error:
                errors[group] = describe_error(error)
        truth = batch.values.astype(np.float64)
        return Predictions(truth, predicted, False, rows.sizes, None, errors, scales=scales, naive=naive)
