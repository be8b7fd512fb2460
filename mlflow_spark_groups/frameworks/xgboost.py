"""XGBoost: its scikit-learn estimators and its Booster as programs."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlflow_spark_groups.columns.arrays import positions
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.compiled.program import REFUSE, Builder, Head, Link, NotCompilable, Op, Trees
from mlflow_spark_groups.frameworks.base import Form, Sample, Table
from mlflow_spark_groups.frameworks.booster_base import BoosterFramework, read_categories, saved_state
from mlflow_spark_groups.frameworks.known_attributes import known_names, require_known, require_names
from mlflow_spark_groups.frameworks.sklearn.trees import as_float32

CLASSES = ("XGBRegressor", "XGBClassifier", "XGBRFRegressor", "XGBRFClassifier", "XGBRanker", "Booster")
# What predict gives for an objective, unless the model is a classifier.
LINKS = {
    **dict.fromkeys(["reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror"], Link.IDENTITY),
    **dict.fromkeys(["reg:absoluteerror", "reg:quantileerror"], Link.IDENTITY),
    **dict.fromkeys(["rank:pairwise", "rank:ndcg", "rank:map"], Link.IDENTITY),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], Link.EXP),
    **dict.fromkeys(["binary:logistic", "reg:logistic"], Link.SIGMOID),
    "multi:softprob": Link.NORMALISED_EXP,
}
_CLASSIFIER_LINKS = {
    "binary:logistic": Link.LOGISTIC,
    "multi:softprob": Link.SOFTMAX,
    "multi:softmax": Link.SOFTMAX,
}
_FIELDS = """
    attributes feature_names feature_types gradient_booster learner_model_param objective name model base_score
    boost_from_average num_class num_feature num_target cats enc feature_segments sorted_idx gbtree_model_param
    num_parallel_tree num_trees iteration_indptr tree_info trees base_weights categories categories_nodes
    categories_segments categories_sizes default_left id left_children loss_changes parents right_children
    split_conditions split_indices split_type sum_hessian tree_param num_deleted num_nodes size_leaf_vector
    reg_loss_param scale_pos_weight pseudo_huber_param huber_slope quantile_loss_param quantile_alpha
    poisson_regression_param max_delta_step tweedie_regression_param tweedie_variance_power
    softmax_multiclass_param lambdarank_param lambdarank_bias_norm lambdarank_normalization ndcg_exp_gain
    lambdarank_num_pair_per_sample lambdarank_pair_method lambdarank_score_normalization lambdarank_unbiased
    ti+ tj-
""".split()  # noqa: SIM905
# An attribute of a model that was trained here on text: for each such feature, its categories. XGBoost's own
# record garbles letters beyond ASCII, and refuses unseen values, which in a small group are common.
_TEXT_CATEGORIES = "text_categories"
_DELETED = 2**31 - 1  # the feature of a node that pruning has removed
# UBJSON's markers for numbers.
_NUMBERS = {ord(mark): struct.Struct(f">{code}") for mark, code in zip("iUIlLdD", "bBhiqfd", strict=True)}
_DTYPES = {mark: np.dtype(number.format) for mark, number in _NUMBERS.items()}
_CONSTANTS = {ord("T"): True, ord("F"): False, ord("Z"): None}
_LENGTH = struct.Struct(">xq")  # XGBoost writes every length as an int64
_OBJECT, _OBJECT_END, _ARRAY, _TYPED, _TEXT = b"{}[$S"


class _SavedTrees(NamedTuple):
    """The trees, left as bytes: parsing each field of each tree would take a fifth as long as fitting them."""

    first: dict[str, Any]
    data: bytes
    total: int

    def field(self, name: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        """One array of the first ``count`` trees, end to end, and its length in each."""
        pieces = self.data.split(len(name).to_bytes(8) + name.encode() + b"[$")[1:]
        if len(pieces) != self.total:
            raise NotCompilable(f"the XGBoost model does not have {name} once in each tree")
        dtype = self.first[name].dtype
        sizes, width = [int.from_bytes(piece[3:11]) for piece in pieces[:count]], dtype.itemsize
        joined = b"".join([piece[11 : 11 + size * width] for piece, size in zip(pieces, sizes, strict=False)])
        return np.frombuffer(joined, dtype), np.array(sizes)


def _skip_trees(data: bytes, at: int) -> tuple[_SavedTrees, int]:
    total, start = _LENGTH.unpack_from(data, at + 2)[0], at + 11
    if not total:
        return _SavedTrees({}, b"", 0), start
    opening = data[
        start : start + 10 + _LENGTH.unpack_from(data, start + 1)[0]
    ]  # up to the first field's name
    end = _parse(data, data.rindex(opening))[1]
    return _SavedTrees(_parse(data, start)[0], data[start:end], total), end


def _parse(data: bytes, at: int = 0) -> tuple[Any, int]:
    """One value of XGBoost's UBJSON, and where it ends. Its JSON takes several times as long."""
    mark, at = data[at], at + 1
    if mark == _ARRAY and data[at] == _TYPED:
        array = np.frombuffer(data, _DTYPES[data[at + 1]], _LENGTH.unpack_from(data, at + 3)[0], at + 12)
        return array, at + 12 + array.nbytes
    if mark == _TEXT:
        end = at + 9 + _LENGTH.unpack_from(data, at)[0]
        return data[at + 9 : end].decode(), end
    if mark == _OBJECT:
        members = {}
        while data[at] != _OBJECT_END:
            end = at + 9 + _LENGTH.unpack_from(data, at)[0]
            name = data[at + 9 : end].decode()
            members[name], at = (_skip_trees if name == "trees" and data[end] == _ARRAY else _parse)(
                data, end
            )
        return members, at + 1
    if mark == _ARRAY:
        items, count, at = [], _LENGTH.unpack_from(data, at + 1)[0], at + 10
        for _ in range(count):
            item, at = _parse(data, at)
            items.append(item)
        return items, at
    if mark in _CONSTANTS:
        return _CONSTANTS[mark], at
    return _NUMBERS[mark].unpack_from(data, at)[0], at + _NUMBERS[mark].size


def _booster(model: Any) -> Any:
    """The model's Booster; None if it is not fitted."""
    return getattr(model, "_Booster", None) if hasattr(model, "get_booster") else model


def _learner(booster: Any) -> dict[str, Any]:
    return _parse(bytes(booster.save_raw("ubj")))[0]["learner"]


def _fields(saved: dict[str, Any]) -> Iterator[str]:
    """The names in a saved model, at any depth. The first tree stands for all, and attributes are the user's."""
    for name, value in saved.items():
        yield name
        if isinstance(value, _SavedTrees):
            yield from _fields(value.first)
        elif isinstance(value, dict) and name != "attributes":
            yield from _fields(value)


def _sorts_quantiles() -> bool:
    from xgboost import __version__

    return tuple(map(int, __version__.split(".")[:2])) > (3, 2)


def _category_sets(saved: _SavedTrees, roots: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each node that has a set, counted from the first tree's root, and its members."""
    (members, lengths), (nodes, counts), (firsts, _), (sizes, _) = (
        saved.field(f"categories{part}", len(roots)) for part in ("", "_nodes", "_segments", "_sizes")
    )
    nodes, firsts = nodes + np.repeat(roots, counts), firsts + np.repeat(np.cumsum(lengths) - lengths, counts)
    for node, first, size in zip(nodes.tolist(), firsts.tolist(), sizes.tolist(), strict=True):
        yield node, members[first : first + size].astype(np.int64)


def _trees(saved: _SavedTrees, outputs: Sequence[int]) -> Trees:
    """The first trees, as many as there are outputs."""
    if not len(outputs):
        raise NotCompilable("the XGBoost model has no trees")
    if int(saved.first["tree_param"]["size_leaf_vector"]) > 1:
        raise NotCompilable("the XGBoost model has multi_strategy='multi_output_tree'")
    feature, left, right, missing_left, condition = (
        saved.field(name, len(outputs))[0]
        for name in ("split_indices", "left_children", "right_children", "default_left", "split_conditions")
    )
    kind, sizes = saved.field("split_type", len(outputs))
    roots, position, is_leaf = np.cumsum(sizes) - sizes, positions(sizes), left < 0
    missing_left = missing_left.copy()
    if kind.max() > 1:
        raise NotCompilable("the XGBoost model has a kind of split that the compiler does not know")
    if (~is_leaf & (np.minimum(left, right) <= position)).any():
        raise NotCompilable("the XGBoost model has trees that were rebuilt after pruning")
    kept = feature != _DELETED
    place, root = np.cumsum(kept) - 1, np.repeat(roots, sizes)
    left, right = place[root + left] - place[root], place[root + right] - place[root]
    sets = {node: of for node, of in _category_sets(saved, roots) if not is_leaf[node]} if kind.any() else {}
    swapped = list(sets)  # XGBoost sends a set's members right
    left[swapped], right[swapped], missing_left[swapped] = (
        right[swapped],
        left[swapped],
        1 - missing_left[swapped],
    )
    condition = condition.astype(np.float32)
    return Trees(
        np.add.reduceat(kept, roots),
        outputs=np.asarray(outputs),
        feature=np.where(is_leaf, -1, feature)[kept],
        threshold=np.nextafter(condition, np.float32(-np.inf))[kept],  # its test is x < condition
        left=left[kept],
        right=right[kept],
        missing_left=missing_left[kept],
        values=condition[kept, None],
        categories={int(place[node]): members for node, members in sets.items()},
    )


def _text_categories(attribute: str | None) -> dict[int, Sequence[Any]]:
    return {int(feature): values for feature, values in json.loads(attribute or "{}").items()}


def _categories(learner: dict[str, Any]) -> dict[int, Sequence[Any]]:
    categories = _text_categories(learner["attributes"].get(_TEXT_CATEGORIES))
    if categories and len(categories) == learner["feature_types"].count("c"):
        return categories
    recorded = learner["gradient_booster"].get("model", {}).get("cats", {}).get("enc", [])
    if "c" in learner["feature_types"] and learner["feature_names"] and not recorded:
        raise NotCompilable("the XGBoost model does not record its categories, as releases before 3.1 do not")
    for i, saved in enumerate(recorded):
        if i in categories:
            continue
        if "offsets" not in saved:
            categories[i] = saved["values"].astype(saved["values"].dtype.newbyteorder("="))
        elif len(saved["offsets"]):
            letters = saved["values"].tobytes()
            if not letters.isascii():
                raise NotCompilable("XGBoost does not record categories faithfully unless they are ASCII")
            categories[i] = [letters[start:end].decode() for start, end in pairwise(saved["offsets"])]
        elif learner["feature_types"][i] == "c":
            raise NotCompilable("the XGBoost model has a categorical feature without categories")
    return categories


def _base(learner: dict[str, Any], link: Link) -> np.ndarray:
    """The initial scores. XGBoost saves them with the link already applied."""
    settings = learner["learner_model_param"]
    guess = np.array(settings["base_score"].strip("[]").split(","), np.float32)
    with np.errstate(divide="ignore"):
        if link in (Link.LOGISTIC, Link.SIGMOID):
            if not 1e-6 < guess.min() <= guess.max() < 1 - 1e-6:  # some releases clip it, and some do not
                raise NotCompilable("the XGBoost model saw almost nothing but one class")
            guess = -np.log(1 / guess - 1, dtype=np.float64)
        elif link == Link.EXP:
            guess = np.log(guess, dtype=np.float64)
    scores = max(int(settings["num_class"]), int(settings.get("num_target", 1)))
    return np.broadcast_to(guess.astype(np.float32), scores)


class XGBoost(BoosterFramework):
    kind = "xgboost"

    def features(self, model: Any) -> list[str] | None:
        names = getattr(_booster(model), "feature_names", None)
        return None if names is None else list(names)

    def categories(self, model: Any) -> Mapping[int, Sequence[Any]]:
        booster = _booster(model)
        text = _text_categories(booster.attr(_TEXT_CATEGORIES))
        if len(text) == (booster.feature_types or []).count("c"):  # saves reading the whole model
            return text
        return _categories(_learner(booster))

    def expect_categories(self, estimator: Any, features: Sequence[Column]) -> None:
        if any(column.type in ("string", "category") for column in features):
            estimator.set_params(enable_categorical=True)

    def record_categories(self, model: Any, rows: pd.DataFrame, text: Sequence[str]) -> None:
        if text:
            found = {i: c.cat.categories for i, (_, c) in enumerate(rows.items()) if c.dtype == "category"}
            words = {i: values.tolist() for i, values in found.items() if values.inferred_type == "string"}
            _booster(model).set_attr(**{_TEXT_CATEGORIES: json.dumps(words)})

    def read_text(self, model: Any, rows: pd.DataFrame) -> pd.DataFrame | np.ndarray:
        """A model that was trained here on text gets codes, with NaN for a value that it did not see."""
        if not (self.is_own(model) and _booster(model).attr(_TEXT_CATEGORIES)):
            return rows
        categories, matrix = self.categories(model), np.empty(rows.shape, np.float32)
        for i, (_, column) in enumerate(rows.items()):
            if i in categories:
                codes = pd.Index(categories[i]).get_indexer(column.astype(object))
                matrix[:, i] = np.where(codes < 0, np.nan, codes)
            else:
                matrix[:, i] = column.to_numpy(np.float32, na_value=np.nan)
        return matrix

    def call(self, model: Any, rows: pd.DataFrame, method: str) -> Any:
        booster = _booster(model)
        if booster is not model and hasattr(model, method) and booster.attr(_TEXT_CATEGORIES):
            return getattr(model, method)(self.read_text(model, self.fitted_columns(model, rows)))
        return super().call(model, rows, method)

    def stops_early(self, estimator: Any) -> bool:
        return self.is_own(estimator) and bool(
            estimator.early_stopping_rounds
            or any(type(callback).__name__ == "EarlyStopping" for callback in estimator.callbacks or ())
        )

    def validation_arguments(self, estimator: Any, sample: Sample) -> dict[str, Any]:
        weights = None if sample.weights is None else [sample.weights]
        return {"eval_set": [(sample.X, sample.y)], "sample_weight_eval_set": weights, "verbose": False}

    def invoke(self, model: Any, rows: pd.DataFrame | np.ndarray, method: str) -> Any:
        from xgboost import DMatrix

        return getattr(model, method)(
            DMatrix(rows, enable_categorical=True) if _booster(model) is model else rows
        )

    def guessed_fields(self, trees: Trees) -> Iterator[tuple[bytes, bytes]]:
        is_leaf = trees.feature < 0
        position = positions(trees.sizes)
        values = trees.values[:, 0].astype(np.float32)
        conditions = np.nextafter(trees.threshold.astype(np.float32), np.float32(np.inf))
        parents, splits = np.zeros(len(position), np.int64), np.flatnonzero(~is_leaf)
        for children in (trees.left, trees.right):
            parents[splits - position[splits] + children[splits]] = position[splits]
        fields = {
            b"base_weights[$d#L": values.astype(">f4"),
            b"default_left[$U#L": trees.missing_left.astype("u1"),
            b"left_children[$l#L": trees.left.astype(">i4"),
            b"parents[$l#L": parents.astype(">i4"),
            b"right_children[$l#L": trees.right.astype(">i4"),
            b"split_conditions[$d#L": np.where(is_leaf, values, conditions).astype(">f4"),
            b"split_indices[$l#L": np.maximum(trees.feature, 0).astype(">i4"),
        }
        packed = [(label, array.tobytes(), array.itemsize) for label, array in fields.items()]
        for size, end in zip(trees.sizes.tolist(), np.cumsum(trees.sizes).tolist(), strict=True):
            count, start = size.to_bytes(8), end - size
            for label, data, width in packed:
                yield label, count + data[start * width : end * width]

    def compile(self, model: Any, builder: Builder, table: Table) -> Head:
        name, booster, form = type(model).__name__, _booster(model), table.form
        if name not in CLASSES or not type(model).__module__.startswith("xgboost.") or booster is None:
            return super().compile(model, builder, table)
        if Form.STORED_ZEROS in form:
            raise NotCompilable(f"{name} follows a step that scales a sparse matrix")
        columns = self.columns(model, table, booster.num_features())
        learner = _parse(bytes(saved_state(booster)["handle"]))[0]["Model"]["learner"]
        objective, kind = learner["objective"]["name"], learner["gradient_booster"]["name"]
        if "weight_drop" in learner["gradient_booster"].get("model", ()):  # how newer releases save it
            kind = "dart"
        if kind != "gbtree":
            raise NotCompilable(f"{name} has booster={kind!r}")
        classes = tuple(range(model.n_classes_)) if name.endswith("Classifier") else ()
        link = (_CLASSIFIER_LINKS if classes else LINKS).get(objective)
        if link is None:
            raise NotCompilable(f"{name} has the objective {objective!r}")
        base, saved = _base(learner, link), learner["gradient_booster"]["model"]
        if objective == "reg:quantileerror" and len(base) > 1 and _sorts_quantiles():
            raise NotCompilable(f"{name} has several quantiles, which this release of XGBoost sorts")
        if classes and (len(classes), len(base)) != ((2, 1) if link == Link.LOGISTIC else (len(base),) * 2):
            raise NotCompilable(f"{name} saw one class, or has several targets")
        if len(classes) == 2 and link == Link.SOFTMAX:
            raise NotCompilable(f"{name} has the objective {objective!r} and two classes")
        # The estimators stop at the best iteration. A Booster does not.
        best, count = learner["attributes"].get("best_iteration"), saved["trees"].total
        if best is not None and booster is not model:
            count = saved["iteration_indptr"][int(best) + 1]
        trees = _trees(saved["trees"], saved["tree_info"][:count])
        require_names("the XGBoost model", _fields(learner), set(_FIELDS))
        require_known(booster)
        # A parameter that is None is not passed on, so the saved model tells all there is to know.
        parameters = vars(model) | (getattr(model, "kwargs", None) or {})
        require_names(
            name, (key for key, value in parameters.items() if value is not None), known_names(model)
        )
        categories = _categories(learner)
        plain = [i for i in range(len(columns)) if i not in categories]
        values = tuple(columns[i] for i in plain)
        if Form.SPARSE in form:  # what a sparse matrix leaves out is missing, not zero
            values = builder.add(Op.AS_MISSING, values, 0)
        values = as_float32(builder, values, takes_nan=True)
        marker = getattr(model, "missing", np.nan)
        if marker is None or (categories and marker == marker):
            raise NotCompilable(f"{name} has missing={marker!r}")
        if marker == marker:
            values = builder.add(Op.AS_MISSING, values, np.float32(marker))
        for i, column in zip(plain, values, strict=True):
            columns[i] = column
        unknown = np.nan if booster is not model and _TEXT_CATEGORIES in learner["attributes"] else REFUSE
        return Head(
            tuple(read_categories(builder, columns, trees, categories, unknown)),
            base,
            trees,
            link,
            classes,
            slack=1e-5 if classes else 0.0,  # it compares float32 probabilities, which tie sooner than scores
            float32=True,
        )


FRAMEWORK = XGBoost()
