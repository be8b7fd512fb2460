"""LightGBM: its scikit-learn estimators and its Booster as programs."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mlflow_spark_groups.columns.arrays import positions
from mlflow_spark_groups.compiled.program import Builder, Head, Link, NotCompilable, Op, Require, Trees
from mlflow_spark_groups.frameworks.base import Form, Sample, Table
from mlflow_spark_groups.frameworks.booster_base import BoosterFramework, read_categories, saved_state
from mlflow_spark_groups.frameworks.known_attributes import known_names, require_known, require_names
from mlflow_spark_groups.frameworks.sklearn.gradient_boosting import set_bits
from mlflow_spark_groups.internals.boosters import with_aliases

if TYPE_CHECKING:
    from lightgbm import Booster

Fields = dict[str, list[str]]
CLASSES = ("LGBMRegressor", "LGBMClassifier", "LGBMRanker", "Booster")
# What predict gives for an objective, unless the model is an LGBMClassifier.
LINKS = {
    **dict.fromkeys(["regression", "regression_l1", "huber", "fair", "quantile", "mape"], Link.IDENTITY),
    **dict.fromkeys(["lambdarank", "rank_xendcg"], Link.IDENTITY),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], Link.EXP),
    **dict.fromkeys(["binary", "cross_entropy", "multiclassova"], Link.SIGMOID),
    "multiclass": Link.NORMALISED_EXP,
}
_CLASSIFIER_LINKS = {"binary": Link.LOGISTIC, "cross_entropy": Link.LOGISTIC, "multiclass": Link.SOFTMAX}
_FIELDS = """
    version num_class num_tree_per_iteration label_index max_feature_idx objective average_output feature_names
    monotone_constraints feature_infos tree_sizes Tree num_leaves num_cat split_feature split_gain threshold
    decision_type left_child right_child leaf_value leaf_weight leaf_count internal_value internal_weight
    internal_count cat_boundaries cat_threshold is_linear shrinkage
""".split()  # noqa: SIM905
_ZERO = float(np.float32(1e-35))  # LightGBM reads anything within this of zero as zero
# Bits of a split's decision_type.
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8


def _booster(model: Any) -> Booster:
    return getattr(model, "_Booster", model)


def _fields(text: str) -> Fields:
    """The lines of LightGBM's text format by their names, each without its name."""
    fields = defaultdict(list)
    for line in filter(None, text.split("\n")[1:]):
        name, _, value = line.partition("=")
        fields[name].append(value)
    return fields


def _values(lines: list[str], dtype: type) -> np.ndarray:
    """One field of all the trees, end to end."""
    return np.fromstring(" ".join(lines).strip(), dtype, sep=" ")


def _printed(values: list[float]) -> bytes:
    return (b"%.17g " * len(values) % tuple(values))[:-1]


def _category_sets(fields: Fields, chosen: np.ndarray, tree_of_split: np.ndarray) -> list[np.ndarray]:
    """The set of each categorical split, given its number in its tree and the tree's."""
    bounds, words = (
        [np.array(line.split(), np.int64) for line in fields[field]]
        for field in ("cat_boundaries", "cat_threshold")
    )
    ranks = np.unique(tree_of_split, return_inverse=True)[
        1
    ]  # only trees that have such splits have these lines
    return [
        set_bits(words[tree][bounds[tree][i] : bounds[tree][i + 1]])
        for tree, i in zip(ranks, chosen.astype(np.int64), strict=True)
    ]


def _trees(fields: Fields, scores: int) -> Trees:
    """A tree's splits come first, then its leaves."""
    n_splits = _values(fields["num_leaves"], np.int64) - 1
    decision = _values(fields["decision_type"], np.int64)
    if not len(n_splits):
        raise NotCompilable("the LightGBM model has no trees")
    if "1" in fields["is_linear"]:
        raise NotCompilable("the LightGBM model has linear_tree=True")
    if (decision & _ZERO_IS_MISSING).any():
        raise NotCompilable("the LightGBM model has zero_as_missing=True")
    require_names("the LightGBM model", fields, set(_FIELDS))
    if decision.max(initial=0) >= 2 * _NAN_IS_MISSING:
        raise NotCompilable("the LightGBM model has a kind of split that the compiler does not know")
    sizes, tree_of_split = 2 * n_splits + 1, np.repeat(np.arange(len(n_splits)), n_splits)
    is_split = positions(sizes) < np.repeat(n_splits, sizes)

    def per_node(of_splits: np.ndarray) -> np.ndarray:
        spread = np.full(len(is_split), -1).astype(of_splits.dtype)
        spread[is_split] = of_splits
        return spread

    def children(field: str) -> np.ndarray:
        child = _values(fields[field], np.int64)
        return per_node(np.where(child < 0, n_splits[tree_of_split] + ~child, child))

    threshold = _values(fields["threshold"], np.float64)
    by_category = decision & _CATEGORICAL > 0
    sets = _category_sets(fields, threshold[by_category], tree_of_split[by_category])
    missing_left = np.where(decision & _NAN_IS_MISSING, decision & _DEFAULT_LEFT > 0, threshold >= 0)
    near_zero = np.where(threshold < 0, np.nextafter(-_ZERO, -1), _ZERO)
    values = np.zeros((len(is_split), 1))
    values[~is_split, 0] = _values(fields["leaf_value"], np.float64)
    return Trees(
        sizes,
        outputs=np.arange(len(sizes)) % scores,
        feature=per_node(_values(fields["split_feature"], np.int64)),
        threshold=per_node(np.where(np.abs(threshold) <= _ZERO, near_zero, threshold)),
        left=children("left_child"),
        right=children("right_child"),
        missing_left=per_node(missing_left & ~by_category),
        values=values,
        categories=dict(zip(np.flatnonzero(is_split)[by_category].tolist(), sets, strict=True)),
    )


def _could_be_codes(extent: str, count: int) -> bool:
    """Whether a feature that LightGBM describes as ``[low:high]``, ``a:b:c`` or ``none`` might hold codes."""
    values = [] if extent == "none" else map(float, extent.strip("[]").split(":"))
    return all(value.is_integer() and -1 <= value < count for value in values)


def _categories(booster: Booster, text: str) -> dict[int, Sequence[Any]]:
    """LightGBM records the categories of pandas columns, but not which columns they belong to.

    By default they belong to its categorical features, in order. If that is wrong for text, the kernel refuses
    the rows. It would not notice for numbers, so those compile only if no other feature could hold the codes.
    """
    lists = booster.pandas_categorical or []
    listed = re.search(r"\n\[categorical_feature: ([\d,]+)\]", text)
    features = sorted(map(int, listed[1].split(","))) if listed else []
    longest = max((len(values) for values in lists if not all(isinstance(v, str) for v in values)), default=0)
    extents = _fields(text[: text.index("\n\n")])["feature_infos"][0].split()
    others = [info for i, info in enumerate(extents) if i not in features]
    # It saves the parameter `categorical_feature` even where the frame's categories overruled it.
    is_overruled = any(extents[i].startswith("[") for i in features) or any(
        info != "none" and not info.startswith("[") for info in others
    )
    is_ambiguous = longest and any(_could_be_codes(info, longest) for info in others)
    if len(features) != len(lists) or is_overruled or is_ambiguous:
        raise NotCompilable("the LightGBM model does not record which of its columns were pandas categories")
    return dict(zip(features, lists, strict=True))


class LightGBM(BoosterFramework):
    kind = "lightgbm"

    def spelling(self, name: str) -> str:
        return name.replace(" ", "_")

    def features(self, model: Any) -> list[str] | None:
        booster = _booster(model)
        names = booster.feature_name() if hasattr(booster, "feature_name") else []
        return None if names == [f"Column_{i}" for i in range(len(names))] else names

    def categories(self, model: Any) -> Mapping[int, Sequence[Any]]:
        booster = _booster(model)
        return _categories(booster, booster.model_to_string(1)) if booster.pandas_categorical else {}

    def read_text(self, model: Any, rows: pd.DataFrame) -> pd.DataFrame:
        """LightGBM matches any categories to those that it recorded, and takes the others for missing."""
        if not (self.is_own(model) and _booster(model).pandas_categorical):
            return rows
        return rows.astype({name: "category" for name, dtype in rows.dtypes.items() if dtype.kind in "OU"})

    def stops_early(self, estimator: Any) -> bool:
        given = estimator.get_params() if self.is_own(estimator) else {}
        return any((given.get(name) or 0) > 0 for name in with_aliases(("early_stopping_round",)))

    def validation_arguments(self, estimator: Any, sample: Sample) -> dict[str, Any]:
        weights = {"eval_sample_weight": None if sample.weights is None else [sample.weights]}
        if "eval_X" in inspect.signature(estimator.fit).parameters:  # from release 4.7 on
            return {"eval_X": (sample.X,), "eval_y": (sample.y,)} | weights
        return {"eval_set": [(sample.X, sample.y)]} | weights

    def guessed_fields(self, trees: Trees) -> Iterator[tuple[bytes, bytes]]:
        features, thresholds, values = (
            a.ravel().tolist() for a in (trees.feature, trees.threshold, trees.values)
        )
        for size, end in zip(trees.sizes.tolist(), np.cumsum(trees.sizes).tolist(), strict=True):
            splits = slice(end - size, end - size + size // 2)
            leaves = slice(end - size + size // 2, end)
            yield b"\nsplit_feature=", _printed(features[splits])
            yield b"\nthreshold=", _printed(thresholds[splits])
            yield b"\nleaf_value=", _printed(values[leaves])

    def compile(self, model: Any, builder: Builder, table: Table) -> Head:
        name, booster = type(model).__name__, _booster(model)
        if name not in CLASSES or not type(model).__module__.startswith("lightgbm.") or booster is None:
            return super().compile(model, builder, table)
        if any(key.startswith("pred") for key in getattr(model, "_other_params", ())):
            raise NotCompilable(f"{name} has parameters that change its predictions, such as pred_early_stop")
        columns = self.columns(model, table, booster.num_feature())
        text = saved_state(booster)["_handle"]
        if 0 < booster.best_iteration < booster.current_iteration():
            text = booster.model_to_string()  # up to the best iteration, as predict does
        body = text[: text.index("\nend of trees")]
        fields = _fields(body)
        require_known(booster)
        # LightGBM saves the parameters of training, whose whole effect is in the trees, and not those of predict.
        saved = tuple(re.findall(r"\n\[(\w+):", text[len(body) :]))
        require_names(name, vars(model).keys() - known_names(model), with_aliases(saved))
        objective, *options = (fields["objective"] or ["custom"])[0].split()
        classes = tuple(model.classes_.tolist()) if name == "LGBMClassifier" else ()
        link = (_CLASSIFIER_LINKS if classes else LINKS).get(objective)
        if link is None or not all(option.startswith(("sigmoid:", "num_class:")) for option in options):
            raise NotCompilable(f"{name} has the objective {' '.join([objective, *options])!r}")
        scores = booster.num_model_per_iteration()
        if classes and len(classes) != (2 if link == Link.LOGISTIC else scores):
            raise NotCompilable(f"{name} saw {len(classes)} of the classes that its objective expects")
        trees = _trees(fields, scores)
        if booster.pandas_categorical is None and Form.FLOATS not in table.form and table.names is None:
            # It rounds an array of integers to float32. From 2^24 up that matters, and this overflows.
            builder.require(builder.add(Op.MULTIPLY, columns, 2.0**1000), Require.NOT_INFINITE)
        categories = _categories(booster, text) if booster.pandas_categorical else {}
        slope = next((float(option[8:]) for option in options if option.startswith("sigmoid:")), 1.0)
        if objective in ("binary", "multiclassova") and slope != float(booster.params.get("sigmoid", slope)):
            raise NotCompilable(f"{name} has a sigmoid with more digits than LightGBM saves")
        return Head(
            tuple(read_categories(builder, columns, trees, categories, unknown=np.nan)),
            np.zeros(scores),
            trees,
            link,
            classes,
            divisor=(len(trees.sizes) // scores if "average_output" in fields else 1) / slope,
            slack=1e-14 if classes else 0.0,  # it compares probabilities, which tie sooner than scores
        )


FRAMEWORK = LightGBM()
