"""What each of MLeap's ops computes, as stages."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from mlflow_spark_groups.compiled.program import (
    REFUSE,
    Builder,
    Columns,
    Head,
    Link,
    NotCompilable,
    Op,
    Trees,
)
from mlflow_spark_groups.mleap import forests, stage_compiler
from mlflow_spark_groups.mleap.archive import Archive, Attributes, double
from mlflow_spark_groups.mleap.stage_compiler import Stage

OPERATIONS = {
    "add": Op.ADD,
    "sub": Op.SUBTRACT,
    "mul": Op.MULTIPLY,
    "div": Op.DIVIDE,
    "max": Op.AT_LEAST,
    "min": Op.AT_MOST,
}
# The scikit-learn exporter in the `mleap` package names each step after its op and a UUID. Spark's names differ.
_PYTHON_EXPORTER_NAME = re.compile(r"'logistic_regression_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}'")


class Source(NamedTuple):
    """One node of a bundle. Its inputs and outputs map ports to column names."""

    op: str
    name: str
    attributes: Attributes
    inputs: dict[str, str]
    outputs: dict[str, str]
    archive: Archive
    folder: str

    def stage(self, width: int, apply: Callable[..., Any], port: int = 0, **options: bool) -> Stage:
        source, output = (
            names[side] if side in names else names[f"{side}{port}"]
            for side, names in (("input", self.inputs), ("output", self.outputs))
        )
        return Stage(self.name, [(source, width)], output, apply, **options)

    def model(self, width: int, apply: Callable[..., Any], **options: bool) -> Stage:
        inputs = [(self.inputs["features"], width)]
        return Stage(self.name, inputs, self.outputs["prediction"], apply, predicts=True, **options)

    @property
    def keeps(self) -> bool:
        return self.attributes.text("handle_invalid") == "keep"

    @property
    def thresholds(self) -> list[float] | None:
        return self.attributes.array("thresholds").tolist() if "thresholds" in self.attributes else None


def _assembler(node: Source) -> Iterator[Stage]:
    def apply(builder: Builder, *parts: Any) -> Columns | Head:
        if any(isinstance(part, Head) for part in parts):
            return _side_by_side(parts)
        return tuple(column for part in parts for column in part)

    shapes = node.attributes.items("input_shapes", "data_shape")
    widths = [0 if s["base"] == "scalar" else int(s["tensorShape"]["dimensions"][0]["size"]) for s in shapes]
    inputs = [(node.inputs[f"input{i}"], width) for i, width in enumerate(widths)]
    yield Stage(node.name, inputs, node.outputs["output"], apply, reads_predictions=True)


def _side_by_side(heads: tuple[Any, ...]) -> Head:
    """Boosted regressors on the same features as one head with a score for each."""
    for head in heads:
        is_sum = (
            isinstance(head, Head) and isinstance(head.terms, Trees) and head.divisor == len(head.base) == 1
        )
        if not is_sum or head.link != Link.IDENTITY or head.sources != heads[0].sources:
            raise NotCompilable(
                "predictions are assembled, and not all are boosted trees on the same features"
            )
    if len({id(head) for head in heads}) < len(heads):
        raise NotCompilable("a prediction is assembled twice")
    parts = [head.terms._replace(outputs=head.terms.outputs + k) for k, head in enumerate(heads)]
    starts = np.cumsum([0, *(len(part.feature) for part in parts)]).tolist()
    arrays = {field: np.concatenate([getattr(part, field) for part in parts]) for field in Trees._fields[:-1]}
    sets = {
        starts[k] + at: members for k, part in enumerate(parts) for at, members in part.categories.items()
    }
    return Head(heads[0].sources, np.zeros(len(heads)), Trees(**arrays, categories=sets))


def _slicer(node: Source) -> Iterator[Stage]:
    places = node.attributes.items("indices", "long") + node.attributes.items("named_indices", "int")
    yield node.stage(node.attributes.count("input_size", "int"), lambda _, x: tuple(x[i] for i in places))


def _standard_scaler(node: Source) -> Iterator[Stage]:
    mean, std = (node.attributes.array(name) if name in node.attributes else None for name in ("mean", "std"))

    def apply(builder: Builder, columns: Columns) -> Columns:
        columns = stage_compiler.standardize(builder, columns, mean, std)
        if mean is None or std is None or std.all():
            return columns
        return builder.add(Op.FILL, columns, np.where(std == 0, 0, np.nan))  # there even NaN becomes zero

    yield node.stage(len(node.attributes.array("std" if mean is None else "mean")), apply)


def _min_max_scaler(node: Source) -> Iterator[Stage]:
    least, most = node.attributes.array("min"), node.attributes.array("max")
    low = node.attributes.number("minValue", 0.0)
    high = node.attributes.number("maxValue", 1.0)
    constant = least == most

    def apply(builder: Builder, columns: Columns) -> Columns:
        columns = builder.add(Op.SUBTRACT, columns, least)
        columns = builder.add(Op.DIVIDE, columns, np.where(constant, 1, most - least))
        columns = builder.add(Op.MULTIPLY, columns, np.where(constant, 0, high - low))
        return builder.add(Op.ADD, columns, np.where(constant, 0.5 * (high - low) + low, low))

    yield node.stage(len(least), apply)


def _max_abs_scaler(node: Source) -> Iterator[Stage]:
    largest = node.attributes.array("maxAbs")

    def apply(builder: Builder, columns: Columns) -> Columns:
        columns = builder.add(Op.DIVIDE, columns, np.where(largest == 0, 1, largest))
        return builder.add(Op.AT_MOST, builder.add(Op.AT_LEAST, columns, -1), 1)

    yield node.stage(len(largest), apply)


def _product(node: Source) -> Iterator[Stage]:
    scale = node.attributes.array("scaling_vec")
    yield node.stage(len(scale), lambda builder, columns: builder.add(Op.MULTIPLY, columns, scale))


def _binary(node: Source) -> Iterator[Stage]:
    operation = node.attributes.text("operation")
    if operation not in OPERATIONS or set(node.inputs) != {"input_a"}:
        raise NotCompilable(f"{node.name} is not one of {', '.join(OPERATIONS)} on a column and a constant")
    op, value = OPERATIONS[operation], node.attributes.number("db")
    inputs = [(node.inputs["input_a"], 0)]
    yield Stage(node.name, inputs, node.outputs["output"], lambda builder, x: builder.add(op, x, value))


def _unary(node: Source) -> Iterator[Stage]:
    def apply(builder: Builder, head: Columns | Head) -> Head:
        if node.attributes.text("operation") != "exp" or not isinstance(head, Head) or head.link:
            raise NotCompilable("the operation is not exp of a regressor's prediction")
        return replace(head, link=Link.EXP)

    yield node.stage(0, apply, reads_predictions=True)


def _imputer(node: Source) -> Iterator[Stage]:
    marker = node.attributes.number("missing_value", np.nan)
    surrogate = node.attributes.number("surrogate_value")
    yield node.stage(0, partial(stage_compiler.impute, marker=marker, surrogate=surrogate))


def _string_indexer(node: Source) -> Iterator[Stage]:
    is_old = "labels_length" not in node.attributes
    for port in range(1 if is_old else node.attributes.count("labels_length", "int")):
        labels = node.attributes.texts("labels" if is_old else f"labels_array_{port}")
        yield node.stage(
            0, partial(stage_compiler.index, keys=labels, codes=range(len(labels)), keep=node.keeps), port
        )


def _string_map(node: Source) -> Iterator[Stage]:
    labels = node.attributes.texts("labels")
    values = node.attributes.array("values").tolist()
    other = node.attributes.number("default_value", 0.0) if node.keeps else REFUSE
    yield node.stage(0, lambda builder, x: (builder.lookup(x[0], labels, values, other, other),))


def _vector_indexer(node: Source) -> Iterator[Stage]:
    items = node.attributes.items
    maps = {
        key: dict(zip(items(f"key_{key}_keys", "double"), items(f"key_{key}_values", "long"), strict=True))
        for key in items("keys", "long")
    }
    apply = partial(stage_compiler.index_vector, maps=maps, keep=node.keeps)
    yield node.stage(node.attributes.count("num_features"), apply)


def _reverse_indexer(node: Source) -> Iterator[Stage]:
    labels = node.attributes.texts("labels")
    yield node.stage(0, lambda _, head: stage_compiler.relabel(head, labels), reads_predictions=True)


def _one_hot(node: Source) -> Iterator[Stage]:
    attributes = node.attributes
    drop_last, is_old = attributes.flag("drop_last"), "size" in attributes
    keep = drop_last if is_old and "handle_invalid" not in attributes else node.keeps
    for port, size in enumerate(
        [attributes.count("size")] if is_old else attributes.items("category_sizes", "int")
    ):
        yield node.stage(
            0, partial(stage_compiler.one_hot, size=int(size), keep=keep, drop_last=drop_last), port
        )


def _linear(node: Source) -> Iterator[Stage]:
    weights = node.attributes.array("coefficients")[None]
    base = np.array([node.attributes.number("intercept")])
    if weights.tolist() == [[1.0]] and base[0] == 0:  # MLeap's one way from a vector to a scalar
        yield node.model(1, lambda _, columns: columns)._replace(predicts=False)
    else:
        yield node.model(weights.size, lambda _, columns: Head(columns, base, weights))


def _logistic(node: Source) -> Iterator[Stage]:
    attributes, cutoff = node.attributes, 0.0
    if (count := attributes.count("num_classes")) > 2:
        link, base = Link.SOFTMAX, attributes.array("intercept_vector").reshape(count)
        # The JVM writes the matrix column by column, and the `mleap` package's exporter row by row.
        order: Literal["C", "F"] = "C" if _PYTHON_EXPORTER_NAME.search(node.name) else "F"
        weights = attributes.array("coefficient_matrix").reshape(count, -1, order=order)
    else:
        link, base = Link.LOGISTIC, np.array([attributes.number("intercept")])
        weights = attributes.array("coefficients")[None]
        cutoff = stage_compiler.logit(attributes.number("threshold", 0.5))

    def apply(builder: Builder, features: Columns | Head) -> Head:
        if not isinstance(features, Head):
            head = Head(features, base, weights)
        elif features.link or base.any() or len(features.base) != count or not _is_identity(weights):
            raise NotCompilable("the features are other models' predictions")
        else:
            head = features
        head = replace(head, link=link, classes=stage_compiler.indexes(max(count, 2)), cutoff=cutoff)
        head = stage_compiler.with_thresholds(head, node.thresholds if count > 2 else None)
        return replace(head, link=Link.VOTE) if attributes.text("output") == "labels" else head

    yield node.model(weights.shape[1], apply, reads_predictions=True)


def _is_identity(weights: np.ndarray) -> bool:
    return weights.shape[0] == weights.shape[1] and np.array_equal(weights, np.eye(len(weights)))


def _nodes(archive: Archive, folder: str) -> Iterator[forests.Node]:
    for line in archive.json_lines(f"{folder}/tree.json"):
        if line["type"] == "leaf":
            yield forests.Node([double(value) for value in line["values"]])
            continue
        split = line["split"]
        if (feature := int(split["featureIndex"])) < 0:
            raise NotCompilable(f"a tree splits on feature {feature}")
        if split["type"] == "categorical":
            members = [float(value) for value in split["categories"]]
            yield forests.Node((), feature, 0.0, members, bool(split["isLeft"]))
        else:
            threshold = double(split["threshold"])  # nothing is at most NaN
            yield forests.Node((), feature, threshold, [] if threshold != threshold else None)


def _trees(node: Source) -> Iterator[Stage]:
    attributes, classify = node.attributes, node.op.endswith("classifier")
    is_single = node.op.startswith("decision_tree")
    folders = [node.folder] if is_single else [f"{node.folder}/{name}" for name in attributes.texts("trees")]

    def apply(builder: Builder, columns: Columns) -> Head:
        members = (_nodes(node.archive, folder) for folder in folders)
        if node.op.startswith("gbt"):
            head = forests.boosted(columns, members, attributes.array("tree_weights").tolist(), classify)
        else:
            head = forests.forest(columns, members, attributes.count("num_classes") if classify else 0)
        return stage_compiler.with_thresholds(head, node.thresholds)

    yield node.model(attributes.count("num_features"), apply)


OPS: dict[str, Callable[[Source], Iterator[Stage]]] = {
    "vector_assembler": _assembler,
    "vector_slicer": _slicer,
    "standard_scaler": _standard_scaler,
    "min_max_scaler": _min_max_scaler,
    "max_abs_scaler": _max_abs_scaler,
    "elementwise_product": _product,
    "math_binary": _binary,
    "math_unary": _unary,
    "imputer": _imputer,
    "string_indexer": _string_indexer,
    "string_map": _string_map,
    "vector_indexer": _vector_indexer,
    "reverse_string_indexer": _reverse_indexer,
    "one_hot_encoder": _one_hot,
    "linear_regression": _linear,
    "logistic_regression": _logistic,
    **{
        f"{family}_{task}": _trees
        for family in ("decision_tree", "random_forest", "gbt")
        for task in ("regression", "classifier")
    },
}
