"""Scoring with forecasters: each row gets the forecast for its key and date."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns import calendar
from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.conversion import Array, restore, to_floats
from mlflow_spark_groups.errors import ScoringError, warn
from mlflow_spark_groups.frameworks.forecaster.series import SeriesError
from mlflow_spark_groups.frameworks.forecaster.stored import Forecaster
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring import model_loading, refusals
from mlflow_spark_groups.scoring.results import Scores

_NULLS = "Or pass on_error='null' to transform, to give such rows a null."


def forecaster(pack: Pack, entry: int) -> Forecaster:
    return model_loading.predictor(pack, entry).model


def scales_of(pack: Pack, frame: pd.DataFrame | pa.Table) -> np.ndarray:
    """For each row, what MASE divides its error by; NaN if the pack does not have its series."""
    keys = [keyed.canonical(frame[key.name], key) for key in pack.spec.keys]
    records = pack.index()[0].match(keys, len(frame))[-1]
    return np.where(records < 0, np.nan, pack.cells(np.maximum(records, 0), ["scale"])["scale"].to_numpy())


class ForecastBatch:
    """``given`` holds the time column and the regressors, by name."""

    def __init__(
        self,
        pack: Pack,
        given: Mapping[str, Array],
        keys: Sequence[pa.Array],
        gives_nulls: bool,
        coverage: float | None,
    ) -> None:
        self.pack, self.keys, self.gives_nulls, self.coverage = pack, keys, gives_nulls, coverage
        self.time = pack.spec.order_by[0]
        self.ticks = calendar.to_ticks(given[self.time.name], self.time)
        self.regressors = {c.name: to_floats(restore(given[c.name], c)) for c in pack.spec.features}
        self.found = np.full((3 if coverage else 1, len(self.ticks)), np.nan)
        self.is_past, self.cause = np.zeros(len(self.ticks), bool), ""

    def scores(self, entries: np.ndarray, levels: np.ndarray) -> Scores:
        (rows,) = (entries >= 0).nonzero()
        self.pack.prefetch(np.unique(self.pack.block_of(entries[rows])).tolist(), programs_only=False)
        # A fallback gets each group's regressors in a call of their own.
        calls = [column.take(rows) for column in (pa.array(entries), *(self.keys if self.regressors else ()))]
        order = keyed.sort_order(calls)
        cuts = np.flatnonzero(keyed.changes([column.take(order) for column in calls], len(rows))) + 1
        for members in np.split(rows[order], cuts) if len(rows) else ():
            self._answer(forecaster(self.pack, int(entries[members[0]])), members)
        is_answered = ~np.isnan(self.found[0])
        self._warn(is_answered, entries >= 0)
        levels = np.where(is_answered, levels, -1)
        return Scores(self.pack.spec.outputs, [self.found[0]], levels, tuple(self.found[1:]), self.is_past)

    def _answer(self, model: Forecaster, rows: np.ndarray) -> None:
        ticks, regressors = self.ticks[rows], {name: column[rows] for name, column in self.regressors.items()}
        steps = model.steps(ticks)
        refused, reason = model.refusals(ticks, steps, regressors)
        if reason:
            self._refuse(rows, reason)
        self.is_past[rows] = (steps <= 0) & ~refused
        if not (due := (steps > 0) & ~refused).any():
            return
        try:
            given = {name: column[due] for name, column in regressors.items()}
            self.found[:, rows[due]] = model.predict(steps[due], given, self.coverage)
        except SeriesError as error:
            self._refuse(rows, str(error))
        except Exception as error:
            reason = f"{type(error).__name__}: {error} {model_loading.version_changes(self.pack)}".strip()
            if not (self.gives_nulls and refusals.is_refusal(error)):
                raise ScoringError(f"Group {self._name(rows[0])} cannot be forecast: {reason}") from error
            self._refuse(rows, reason)

    def _refuse(self, rows: np.ndarray, reason: str) -> None:
        self.cause = self.cause or f"Group {self._name(rows[0])} cannot be forecast: {reason}"
        if not self.gives_nulls:
            raise ScoringError(f"{self.cause} {_NULLS}") from None

    def _warn(self, is_answered: np.ndarray, has_model: np.ndarray) -> None:
        lacks_bounds = is_answered & np.isnan(self.found[1:]).any(axis=0)
        for rows, what in (
            (
                self.is_past,
                "are not after the history that their model was fitted on, so their forecast is null",
            ),
            (
                lacks_bounds,
                "lie further ahead than their model's errors were measured, so their interval is null",
            ),
        ):
            if rows.any():
                date = calendar.describe(self.ticks[first := int(rows.argmax())], self.time)
                warn(
                    f"{rows.sum():,} of {len(rows):,} rows {what}. One is {date} of group {self._name(first)}."
                )
        if count := np.count_nonzero(has_model & ~is_answered & ~self.is_past):
            warn(f"{count:,} of {len(has_model):,} rows were refused, and are null. {self.cause}")

    def _name(self, row: int) -> str:
        return keyed.describe(self.pack.spec.keys, self.keys, int(row))
