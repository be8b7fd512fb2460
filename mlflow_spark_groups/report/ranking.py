"""Which groups matter and are bad: each one's share of the total error, and the order in which rows are listed."""

import numpy as np

from mlflow_spark_groups.evaluation.standing import POOLED
from mlflow_spark_groups.report.causes import in_turns
from mlflow_spark_groups.report.summary import TRAIN, Groups, losses

# The metrics that come from a mean over rows, which can so be added up over groups, and what that sum is.
SUMS = {
    "rmse": "squared error",
    "mae": "absolute error",
    "mape": "percentage error",
    "smape": "percentage error",
    "mase": "scaled error",
    "log_loss": "log loss",
    "accuracy": "wrong labels",
}


class Ranking:
    """The groups' errors, summed over the rows that each was measured on."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.on_training_rows = groups.headline.startswith(TRAIN)
        prefix, headline = TRAIN * self.on_training_rows, groups.headline.removeprefix(TRAIN)
        choices = ("rmse" if headline == "r2" else headline, "mae", "accuracy")
        basis = next((name for name in choices if name in SUMS and prefix + name in groups.metrics), "")
        self.what = SUMS.get(basis, "")
        self.of_blend = POOLED + prefix + basis in groups.metrics
        self.rows = self._measured_rows()
        error = np.array(groups.metric(prefix + basis))
        if self.of_blend:  # which is what the pack predicts
            blended = groups.metric(POOLED + prefix + basis)
            np.copyto(error, blended, where=~np.isnan(blended))
        with np.errstate(all="ignore"):  # in place, as the table may be large
            if basis == "rmse":
                error **= 2
            elif basis == "accuracy":
                np.subtract(1, error, out=error)
            error *= self.rows
            self.is_counted = groups.is_group & np.isfinite(error)
            total = error.sum(where=self.is_counted)
            self.has_shares = bool(0 < total < np.inf)
            error /= total
            self.loss = losses(groups.headline, groups.score).astype(np.float32)
            # An infinite error ranks first, though it is in no total.
            self.badness = error.astype(np.float32) if self.has_shares else self.loss

    def shares(self, positions: np.ndarray) -> np.ndarray:
        return np.where(self.is_counted[positions] & self.has_shares, self.badness[positions], np.nan).astype(
            float
        )

    def _measured_rows(self) -> np.ndarray:
        """``test_rows``. An older record has none, and is taken to hold out the same part as the others."""
        groups = self.groups
        labelled = groups.rows - np.nan_to_num(
            groups.numbers("unlabelled_rows").astype(np.float32), copy=False
        )
        held_out = groups.numbers("test_rows").astype(np.float32)
        if not self.on_training_rows and (known := groups.is_group & (held_out > 0) & (labelled > 0)).any():
            labelled *= held_out[known].sum() / labelled[known].sum()
            np.copyto(labelled, held_out, where=~np.isnan(held_out))
        return labelled

    def worst(self, count: int) -> np.ndarray:
        """Positions of the groups with the largest shares or, without shares, the worst headline metric."""
        return highest(self.badness, self.groups.is_group & ~np.isnan(self.badness), count)

    def parts_of(self, positions: np.ndarray) -> tuple[float, float]:
        """Some groups' share of the error, and of the rows that it was measured on."""
        counted = positions[self.is_counted[positions]]
        return self.shares(counted).sum(), self.rows[counted].sum() / self.rows[self.is_counted].sum()

    def notable(self, count: int) -> np.ndarray:
        """Positions of the rows to list, of which any first part is the best list of that length.

        Failures come before all else. Then several rankings take turns, among them the worst headline metric in
        groups of at least 1, 10, 100, ... rows, so that the page's minimum size finds the worst of a large pack.
        """
        groups = self.groups
        failures = in_turns(groups.table, groups.status["failed"] | groups.is_kept)[:count]
        sizes = 10 ** np.arange(len(f"{np.nanmax(groups.rows, initial=1):.0f}"))
        scored, fallbacks = groups.is_group & ~np.isnan(self.loss), np.flatnonzero(~groups.is_group)
        rankings = [
            highest(self.badness, groups.is_group & (groups.status["rejected"] | groups.failing), count),
            highest(self.badness, groups.is_group, count),
            _alternate([highest(self.loss, scored & (groups.rows >= size), count) for size in sizes]),
            fallbacks[np.argsort(groups.level[fallbacks], kind="stable")][:count],
        ]
        return _without_repeats(np.concatenate([failures, _alternate(rankings)]))[:count]


def highest(values: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    """Positions of the highest values under a mask, highest first. NaN comes last."""
    negated = np.nan_to_num(-values, copy=False, nan=np.inf)
    if among.sum() > count:
        cut = np.partition(negated[among], count)[count]
        ties = np.flatnonzero(among & (negated == cut))[:count]
        positions = np.concatenate([np.flatnonzero(among & (negated < cut)), ties])
    else:
        positions = np.flatnonzero(among)
    return positions[np.argsort(negated[positions], kind="stable")[:count]]


def _alternate(rankings: list[np.ndarray]) -> np.ndarray:
    turns = np.concatenate([np.arange(len(ranking)) for ranking in rankings])
    return _without_repeats(np.concatenate(rankings)[np.argsort(turns, kind="stable")])


def _without_repeats(positions: np.ndarray) -> np.ndarray:
    return positions[np.sort(np.unique(positions, return_index=True)[1])]
