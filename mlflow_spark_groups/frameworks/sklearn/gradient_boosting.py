"""scikit-learn's gradient boosting, plain and by histograms, as heads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mlflow_spark_groups.compiled.program import Builder, Head, Link, NotCompilable, Trees
from mlflow_spark_groups.frameworks.base import Table
from mlflow_spark_groups.frameworks.known_attributes import require_names
from mlflow_spark_groups.frameworks.sklearn.step_inputs import numbers
from mlflow_spark_groups.frameworks.sklearn.transformers import compile_transformer
from mlflow_spark_groups.frameworks.sklearn.trees import as_float32, join_trees

_LINKS = {
    "IdentityLink": Link.IDENTITY,
    "LogLink": Link.EXP,
    "LogitLink": Link.LOGISTIC,
    "HalfLogitLink": Link.LOGISTIC,
    "MultinomialLogit": Link.SOFTMAX,
}
_PREDICTOR = {"nodes", "binned_left_cat_bitsets", "raw_left_cat_bitsets"}
_NODE_FIELDS = """
    value count feature_idx num_threshold missing_go_to_left left right gain depth is_leaf bin_threshold
    is_categorical bitset_idx
""".split()  # noqa: SIM905
_RAREST_CLASS = 1e-6  # scikit-learn clips smaller shares, at a bound that depends on its release


def set_bits(words: np.ndarray) -> np.ndarray:
    """The members of a set that is stored as bits of 32-bit words."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def _link_and_classes(model: Any) -> tuple[Link, tuple[Any, ...]]:
    name = type(model).__name__
    classes = tuple(getattr(model, "classes_", np.zeros(0)).tolist())
    if not isinstance(model.loss, str):
        raise NotCompilable(f"{name} has a loss of its own")
    if len(classes) == 1:
        raise NotCompilable(f"{name} saw one class")
    return _LINKS[type(model._loss.link).__name__], classes


def _initial_scores(model: Any) -> np.ndarray:
    if isinstance(model.init_, str):  # "zero"
        return np.zeros(model.estimators_.shape[1])
    if model.init is not None:
        raise NotCompilable(f"{type(model).__name__} starts from another estimator, given as init")
    if not hasattr(model, "classes_"):
        return model.init_.constant_.astype(np.float64).ravel()
    shares = model.init_.class_prior_.astype(np.float64)
    if shares.min() < _RAREST_CLASS:
        raise NotCompilable(f"{type(model).__name__} has a class with almost no weight")
    return model._loss.link.link(shares[1:] if len(shares) == 2 else shares[None]).ravel()


def _gradient(model: Any, builder: Builder, table: Table) -> Head:
    link, classes = _link_and_classes(model)
    rate, (rounds, scores) = float(model.learning_rate), model.estimators_.shape
    if rate < 1e-100:
        raise NotCompilable(f"{type(model).__name__} has learning_rate={rate}")
    trees = join_trees(model.estimators_.ravel())._replace(outputs=np.tile(np.arange(scores), rounds))
    # The rate goes in the divisor, so that the leaves equal the estimator's and need not be stored twice.
    base, gain = _initial_scores(model), 2 * rate if model.loss == "exponential" else rate
    largest = np.abs(base).max() + rounds * rate * np.abs(trees.values).max()
    return Head(
        as_float32(builder, numbers(model, table), takes_nan=False),
        base / rate,
        trees,
        link,
        classes,
        divisor=1 / gain,
        cutoff=-5e-324,  # a score of zero means the second class
        slack=1e-15 * rounds * largest if classes else 0.0,
    )


def _histogram(model: Any, builder: Builder, table: Table) -> Head:
    link, classes = _link_and_classes(model)
    if model._preprocessor is not None:  # it encodes the categorical features, and moves them to the front
        coded, plain = (
            Table(tuple(table.columns[i] for i in np.flatnonzero(mask)), None)
            for mask in (model.is_categorical_, ~model.is_categorical_)
        )
        coded = compile_transformer(model._preprocessor.named_transformers_["encoder"], builder, coded)
        table = Table(coded.columns + plain.columns, None)
    predictors = [predictor for stage in model._predictors for predictor in stage]
    nodes = np.frombuffer(b"".join(predictor.nodes for predictor in predictors), predictors[0].nodes.dtype)
    require_names("a tree", vars(predictors[0]), _PREDICTOR)
    require_names("a tree's node", nodes.dtype.names or (), set(_NODE_FIELDS))
    sizes = np.array([len(predictor.nodes) for predictor in predictors])
    is_leaf = nodes["is_leaf"] > 0
    by_category = np.flatnonzero((nodes["is_categorical"] > 0) & ~is_leaf)
    tree_of_node = np.searchsorted(np.cumsum(sizes), by_category, side="right")
    trees = Trees(
        sizes,
        outputs=np.arange(len(sizes)) % model.n_trees_per_iteration_,
        feature=np.where(is_leaf, -1, nodes["feature_idx"]),
        threshold=nodes["num_threshold"],
        left=nodes["left"].astype(np.int64),
        right=nodes["right"].astype(np.int64),
        missing_left=nodes["missing_go_to_left"],
        values=nodes["value"][:, None],
        categories={
            int(node): set_bits(predictors[tree].raw_left_cat_bitsets[nodes["bitset_idx"][node]])
            for node, tree in zip(by_category, tree_of_node, strict=True)
        },
    )
    return Head(numbers(model, table), model._baseline_prediction.ravel(), trees, link, classes)


HISTOGRAMS = ("HistGradientBoostingRegressor", "HistGradientBoostingClassifier")
HEADS: dict[str, Callable[[Any, Builder, Table], Head]] = {
    **dict.fromkeys(["GradientBoostingRegressor", "GradientBoostingClassifier"], _gradient),
    **dict.fromkeys(HISTOGRAMS, _histogram),
}
