"""A grid or randomized search over a fast estimator: each candidate and fold is one fit of all the groups.

The timings in ``cv_results_`` are each group's share of that fit. A group is left to the search's own ``fit`` if
any of its fits is, or if rounding could change the candidates' ranks.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from sklearn import model_selection as selection
from sklearn.base import clone, is_classifier, is_regressor

from mlflow_spark_groups.evaluation.metrics import measure
from mlflow_spark_groups.training.learners.fast.batch import Batch, BatchLearner
from mlflow_spark_groups.training.learners.fast.batch_model import PerGroup, is_plain, quiet_fit
from mlflow_spark_groups.training.learners.fast.one_by_one import fitter_for, has_fitter
from mlflow_spark_groups.training.learners.fast.shortcut import copy_with
from mlflow_spark_groups.training.learners.fast.stack import Stack

Folds = list[tuple[np.ndarray, np.ndarray]]
# For each scoring: our metric, its sign and power, and the power of the target's unit in the score.
_REGRESSION = {
    **dict.fromkeys([None, "r2"], ("r2", 1, 1, 0)),
    "neg_mean_squared_error": ("rmse", -1, 2, 2),
    "neg_root_mean_squared_error": ("rmse", -1, 1, 1),
    "neg_mean_absolute_error": ("mae", -1, 1, 1),
}
_BY_SIZE = (selection.KFold, selection.RepeatedKFold, selection.ShuffleSplit, selection.TimeSeriesSplit)
_BY_CLASS = (selection.StratifiedKFold, selection.RepeatedStratifiedKFold, selection.StratifiedShuffleSplit)
CLOSEST = 1e-10  # scores that are nearer than this share of their scale may be ranked by rounding
FLATTEST = 1e-4  # a fold whose target varies by less than this share of its size is scored on rounding


def _candidates(search: Any) -> list[Any]:
    if type(search) is selection.GridSearchCV:
        settings = selection.ParameterGrid(search.param_grid)
    else:
        settings = selection.ParameterSampler(
            search.param_distributions, search.n_iter, random_state=search.random_state
        )
    return [clone(search.estimator).set_params(**clone(params, safe=False)) for params in settings]


def _repeats(splitter: Any) -> bool:
    """Whether the splitter gives the same folds each time."""
    if splitter is None or isinstance(splitter, int):
        return True
    return type(splitter) in (*_BY_SIZE, *_BY_CLASS) and (
        isinstance(getattr(splitter, "random_state", 0), int) or getattr(splitter, "shuffle", True) is False
    )


def knows(estimator: Any) -> bool:
    if not is_plain(estimator, selection.GridSearchCV, selection.RandomizedSearchCV):
        return False
    try:
        is_kind = is_classifier if is_classifier(estimator) else is_regressor
        return (
            estimator.refit is True
            and not estimator.verbose
            and isinstance(getattr(estimator, "random_state", 0), int)
            and estimator.scoring in ((None, "accuracy") if is_kind is is_classifier else tuple(_REGRESSION))
            and _repeats(estimator.cv)
            and all(is_kind(candidate) and has_fitter(candidate) for candidate in _candidates(estimator))
        )
    except (ValueError, TypeError, AttributeError):  # `fit` says what is wrong with the grid
        return False


class Fitter:
    def __init__(self, estimator: Any, learner: BatchLearner) -> None:
        self._search, self._template, self._classify = estimator, None, is_classifier(estimator)
        self._fitters = [fitter_for(candidate, learner) for candidate in _candidates(estimator)]
        self._splitter = selection.check_cv(estimator.cv, np.arange(2), classifier=self._classify)
        self._folds_of_size = lru_cache(512)(lambda size: self._split(np.zeros(size)))
        self._count = self._splitter.get_n_splits()
        self.saved_fits = self._count * sum(1 + fitter.saved_fits for fitter in self._fitters)

    def _split(self, y: np.ndarray) -> Folds:
        try:
            return list(self._splitter.split(y, y))
        except ValueError:  # too few rows
            return []

    def _folds(self, y: np.ndarray) -> Folds:
        return (
            self._folds_of_size(len(y))
            if type(self._splitter) in _BY_SIZE and len(y) < 1024
            else self._split(y)
        )

    def fit(self, stack: Stack) -> Iterator[Batch]:
        if not (self._classify or stack.has_double_target):
            return
        folds = [self._folds(stack.y[span]) for span in stack.spans]
        if not len(groups := np.flatnonzero(list(map(len, folds)))):
            return
        stack = stack.select(groups)
        measured = self._cross_validate(stack, [each for each in folds if each])
        results: dict[str, np.ndarray] = {}
        for name, values in measured.items():
            results |= {f"mean_{name}": values.mean(axis=2), f"std_{name}": values.std(axis=2)}
            if name.endswith("score"):
                results |= {f"split{fold}_{name}": values[:, :, fold] for fold in range(self._count)}
        scores = results["mean_test_score"]
        results["rank_test_score"] = rankdata(-np.nan_to_num(scores), "min", axis=1)
        is_sure = self._is_sure(stack, measured["test_score"])
        is_sure &= np.isfinite(results.get("mean_train_score", scores)).all(axis=1)
        best = np.where(is_sure, scores.argmax(axis=1), -1)
        for choice in np.unique(best[is_sure]).tolist():
            chosen, start = np.flatnonzero(best == choice), time.perf_counter()
            batches = list(self._fitters[choice].fit(stack.select(chosen)))
            seconds = (time.perf_counter() - start) / len(chosen)
            for members, model in batches:
                if len(members := chosen[members]):
                    yield groups[members], self._searched(stack, members, results, choice, model, seconds)

    def _cross_validate(self, stack: Stack, folds: list[Folds]) -> dict[str, np.ndarray]:
        """Scores and timings as (groups, candidates, folds); NaN where a fit or a score was not made."""
        names = ["fit_time", "score_time", "test_score", *["train_score"] * self._search.return_train_score]
        measured = {name: np.full((len(stack), len(self._fitters), self._count), np.nan) for name in names}
        for fold in range(self._count):
            train, test = (_part(stack, [each[fold][side] for each in folds]) for side in range(2))
            scored = dict(zip(names[2:], (test, train), strict=False))
            for candidate, fitter in enumerate(self._fitters):
                predicted = {
                    name: np.zeros(len(part.y), object if self._classify else float)
                    for name, part in scored.items()
                }
                is_fitted, start, scoring = np.zeros(len(stack), bool), time.perf_counter(), 0.0
                for groups, model in fitter.fit(train):
                    is_fitted[groups], fitted = True, time.perf_counter()
                    for name, part in scored.items() if len(groups) else ():
                        predicted[name][part.rows_of(groups)] = fitter.predict(model, part.select(groups))
                    scoring += time.perf_counter() - fitted
                measured["fit_time"][:, candidate, fold] = (time.perf_counter() - start - scoring) / len(
                    stack
                )
                measured["score_time"][:, candidate, fold] = scoring / len(stack)
                for name, part in scored.items():
                    measured[name][is_fitted, candidate, fold] = self._scores(part, predicted[name])[
                        is_fitted
                    ]
        return measured

    def _scores(self, part: Stack, predicted: np.ndarray) -> np.ndarray:
        is_sure = ~part.reduce(np.logical_or, pd.isna(predicted))
        if self._classify:
            return np.where(
                is_sure, part.reduce(np.add, (predicted == part.y).astype(int)) / part.sizes, np.nan
            )
        low, high = (part.reduce(end, part.y.astype(np.float64)) for end in (np.minimum, np.maximum))
        is_sure &= high - low > FLATTEST * np.maximum(-low, high)
        metric, sign, power, _ = _REGRESSION[self._search.scoring]
        return np.where(
            is_sure, sign * measure(part.y, predicted, False, part.sizes)[metric] ** power, np.nan
        )

    def _is_sure(self, stack: Stack, scores: np.ndarray) -> np.ndarray:
        is_sure = np.isfinite(scores).all(axis=(1, 2))
        if self._classify:  # accuracy is a count, which has no rounding
            return is_sure
        ranked = np.take_along_axis(scores, scores.mean(axis=2).argsort(axis=1)[:, :, None], axis=1)
        y, means = stack.y.astype(np.float64), ranked.mean(axis=2)
        unit = (stack.reduce(np.maximum, y) - stack.reduce(np.minimum, y)) ** _REGRESSION[
            self._search.scoring
        ][3]
        is_apart = np.diff(means, axis=1) > CLOSEST * (np.abs(means[:, 1:]) + unit[:, None])
        is_twin = (np.diff(ranked, axis=1) == 0).all(axis=2)  # such as two lassos that keep no feature
        return is_sure & (is_apart | is_twin).all(axis=1)

    def _searched(
        self,
        stack: Stack,
        groups: np.ndarray,
        results: dict[str, np.ndarray],
        choice: int,
        best: Any,
        seconds: float,
    ) -> Any:
        first = int(groups[0])
        template = self._template = self._template or quiet_fit(
            self._search, stack.given(first), stack.y[stack.spans[first]]
        )
        example = template.cv_results_
        shared = {name: value for name, value in example.items() if name.startswith("param")}
        by_group = {name: PerGroup.like(example[name], values[groups]) for name, values in results.items()}
        return copy_with(
            template,
            cv_results_={name: (shared | by_group)[name] for name in example},
            best_estimator_=best,
            best_index_=type(template.best_index_)(choice),
            best_params_=example["params"][choice],
            best_score_=PerGroup.like(template.best_score_, results["mean_test_score"][groups, choice]),
            refit_time_=PerGroup.like(template.refit_time_, np.full(len(groups), seconds)),
        )

    def predict(self, model: Any, stack: Stack) -> np.ndarray:
        return self._fitters[model.best_index_].predict(model.best_estimator_, stack)


def _part(stack: Stack, rows: list[np.ndarray]) -> Stack:
    """These rows of each group, counted from the group's first."""
    sizes = np.array([len(each) for each in rows])
    return stack.take(np.concatenate(rows) + np.repeat(stack.starts, sizes), sizes)
