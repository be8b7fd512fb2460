"""A model that remembers its training rows, and predicts which of them each row is, to the last dtype."""

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin


def spelt(frame):
    """Each row as text that shows its columns' order, dtypes, categories, values and nulls."""

    def cell(value):
        return f"{value.dtype}{value.tolist()}" if isinstance(value, np.ndarray) else repr(value)

    def kind(dtype):
        return (
            (dtype.categories.tolist(), dtype.ordered)
            if isinstance(dtype, pd.CategoricalDtype)
            else str(dtype)
        )

    columns = [
        [f"{name}: {kind(values.dtype)} = {cell(v)}" for v in values] for name, values in frame.items()
    ]
    return ["; ".join(row) for row in zip(*columns, strict=True)]


class Recording(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.known_, self.rows_ = dict(zip(spelt(X), y, strict=True)), X
        return self

    def predict(self, X):
        for row in spelt(X):
            assert row in self.known_, f"got {row}, and was trained on {list(self.known_)}"
        return np.array([self.known_[row] for row in spelt(X)], float)
