"""What each of Spark ML's fitted stages computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mlflow_spark_groups.columns.names import quoted
from mlflow_spark_groups.compiled.program import Builder, Columns, Head, Link, NotCompilable, Op, Require
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.internals import jvm
from mlflow_spark_groups.mleap import forests, stage_compiler
from mlflow_spark_groups.mleap.stage_compiler import Stage

if TYPE_CHECKING:  # a pack of Spark ML models loads without pyspark
    from pyspark.ml import feature as ml
    from pyspark.sql import DataFrame

INTEGERS = ("tinyint", "smallint", "int", "bigint")
UNKNOWN = "unknown"  # as a column's type


@dataclass
class Schema:
    """What fitted stages do not record about their input columns."""

    types: dict[str, str] = field(default_factory=dict)  # as in DataFrame.dtypes
    widths: dict[str, int] = field(default_factory=dict)  # of vector columns
    takes_nan: set[str] = field(default_factory=set)  # columns that a stage reads with handleInvalid="keep"

    @classmethod
    def of(cls, df: DataFrame) -> Schema:
        types, widths = dict(df.dtypes), {}
        for name in types:
            if types[name] == "vector":
                column = df[quoted(name)]
                if found := df.select(column).where(column.isNotNull()).take(1):
                    widths[name] = len(found[0][0])
        return cls(types, widths)

    @classmethod
    def of_example(cls, model: Any, example: pd.DataFrame | None) -> Schema:
        given = {} if example is None else {str(name).lower(): values for name, values in example.items()}
        return cls({name: _spark_type(given.get(name.lower())) for name in outside_columns(members(model))})


def _spark_type(values: pd.Series | None) -> str:
    if values is None:
        return UNKNOWN
    if (kind := pd.api.types.infer_dtype(values)) == "integer":
        return "bigint"
    if kind == "decimal":
        return f"decimal(38,{max(-value.as_tuple().exponent for value in values.dropna())})"
    # pandas turns integers into floats to hold a null.
    if kind != "floating" or (values.dtype == np.float64 and values.hasnans and not (values % 1).any()):
        return UNKNOWN
    return "float" if values.dtype.itemsize == 4 else "double"


def members(model: Any) -> list[Any]:
    """The stages of a pipeline or of a search, fitted or not, at any depth."""
    if hasattr(model, "getEstimatorParamMaps"):
        return members(model.bestModel if hasattr(model, "bestModel") else model.getEstimator())
    if type(model).__name__ in ("Pipeline", "PipelineModel"):
        inner = model.getStages() if hasattr(model, "fit") else model.stages
        return [member for stage in inner for member in members(stage)]
    return [model]


def will_compile(stage: Any) -> bool:
    """Whether a stage, once it is fitted, has a compiled form."""
    name = type(stage).__name__.replace("Regressor", "Regression").replace("Classifier", "Classification")
    return type(stage).__module__.startswith("pyspark.ml.") and bool({name, f"{name}Model"} & _STAGES.keys())


def outside_columns(parts: list[Any]) -> list[str]:
    """The columns that stages read, and that no earlier stage makes. Labels and weights do not count."""

    def named(part: Any, *params: str) -> list[str]:
        values = (part.getOrDefault(name) for name in params if part.hasParam(name) and part.isDefined(name))
        return [name for value in values for name in ([value] if isinstance(value, str) else value)]

    read: list[str] = []
    made: set[str] = set()
    for part in parts:
        read += [name for name in named(part, "inputCol", "inputCols", "featuresCol") if name not in made]
        made.update(named(part, "outputCol", "outputCols", "predictionCol"))
    return list(dict.fromkeys(read))


def stages_of(model: Any, schema: Schema | None = None) -> list[Stage]:
    schema, found = schema or Schema(), list[Stage]()
    keeping = [part for part in members(model) if part.hasParam("handleInvalid") and _keeps(part)]
    takes_nan = {name for part in keeping for name in outside_columns([part])}
    schema = Schema(dict(schema.types), dict(schema.widths), takes_nan)
    for member in members(model):
        kind = type(member)
        if hasattr(member, "fit"):
            raise NotCompilable(f"{kind.__name__} is not fitted")
        if not kind.__module__.startswith("pyspark.ml.") or kind.__name__ not in _STAGES:
            raise NotCompilable(f"{kind.__name__} has no compiled form")
        if not jvm.is_classic(member):
            raise NotCompilable(f"{kind.__name__} was fitted over Spark Connect, which hides its parameters")
        found += _STAGES[kind.__name__](member, schema)
    return found


def column_pairs(stage: Any) -> list[tuple[str, str]]:
    if stage.hasParam("inputCols") and stage.isSet("inputCols"):
        return list(zip(stage.getInputCols(), stage.getOutputCols(), strict=True))
    return [(stage.getInputCol(), stage.getOutputCol())]


def label_indexer(parts: list[Any], label: str) -> tuple[str, list[str]] | None:
    """The column from which a fitted string indexer makes the label column, and the labels in order."""
    for part in parts:
        if type(part).__name__ == "StringIndexerModel":
            for (source, output), labels in zip(column_pairs(part), part.labelsArray, strict=True):
                if output == label:
                    return source, list(labels)
    return None


def _step(stage: Any, width: int, apply: Callable[..., Any], place: int = 0, **options: bool) -> Stage:
    source, output = column_pairs(stage)[place]
    return Stage(type(stage).__name__, [(source, width)], output, apply, **options)


def _model(model: Any, apply: Callable[[Builder, Columns], Head]) -> Stage:
    inputs = [(model.getFeaturesCol(), model.numFeatures)]
    return Stage(type(model).__name__, inputs, model.getPredictionCol(), apply, predicts=True)


def _keeps(stage: Any) -> bool:
    return stage.getHandleInvalid() == "keep"


def _size_hint(hint: ml.VectorSizeHint, schema: Schema) -> Iterator[Stage]:
    name = hint.getInputCol()
    schema.widths[name] = hint.getSize()
    yield Stage("VectorSizeHint", [(name, hint.getSize())], name, lambda _, columns: columns)


def _assembler(assembler: ml.VectorAssembler, schema: Schema) -> Iterator[Stage]:
    inputs = [(name, schema.widths.get(name, 0)) for name in assembler.getInputCols()]

    def apply(builder: Builder, *parts: Columns) -> Columns:
        if not _keeps(assembler):  # Spark looks for NaN in scalars only
            scalars = [
                part[0] for part, (_, width) in zip(parts, inputs, strict=True) if len(part) == 1 > width
            ]
            builder.require(scalars, Require.NOT_NAN)
        return tuple(column for part in parts for column in part)

    yield Stage("VectorAssembler", inputs, assembler.getOutputCol(), apply)


def _standard_scaler(scaler: ml.StandardScalerModel, schema: Schema) -> Iterator[Stage]:
    mean = scaler.mean.toArray() if scaler.getWithMean() else None
    std = scaler.std.toArray() if scaler.getWithStd() else None
    yield _step(scaler, len(scaler.std), partial(stage_compiler.standardize, mean=mean, std=std))


def _robust_scaler(scaler: ml.RobustScalerModel, schema: Schema) -> Iterator[Stage]:
    median = scaler.median.toArray() if scaler.getWithCentering() else None
    spread = scaler.range.toArray() if scaler.getWithScaling() else None
    yield _step(scaler, len(scaler.range), partial(stage_compiler.standardize, mean=median, std=spread))


def _max_abs_scaler(scaler: ml.MaxAbsScalerModel, schema: Schema) -> Iterator[Stage]:
    largest = scaler.maxAbs.toArray()
    yield _step(
        scaler,
        len(largest),
        partial(stage_compiler.standardize, mean=None, std=np.where(largest, largest, 1)),
    )


def _min_max_scaler(scaler: ml.MinMaxScalerModel, schema: Schema) -> Iterator[Stage]:
    least, low, high = scaler.originalMin.toArray(), scaler.getMin(), scaler.getMax()
    spread = scaler.originalMax.toArray() - least

    def apply(builder: Builder, columns: Columns) -> Columns:
        scale = np.divide(high - low, spread, out=np.zeros(len(spread)), where=spread != 0)
        columns = builder.add(Op.MULTIPLY, builder.add(Op.SUBTRACT, columns, least), scale)
        return builder.add(Op.ADD, columns, np.where(scale == 0, (low + high) / 2, low))

    yield _step(scaler, len(least), apply)


def _imputer(imputer: ml.ImputerModel, schema: Schema) -> Iterator[Stage]:
    surrogates = cache(lambda: imputer.surrogateDF.collect()[0])  # a Spark job

    marker = imputer.getMissingValue()

    def apply(builder: Builder, source: Columns, name: str, output: str) -> Columns:
        kind = schema.types.get(name, "double")
        if not np.isnan(marker) and output in schema.takes_nan and kind in ("float", "double", UNKNOWN):
            # Spark would fill a null and hand a NaN on to the model, and here the two are one value.
            builder.require(source, Require.NOT_NAN)
        return stage_compiler.impute(builder, source, marker, _cast(surrogates()[name], kind, name))

    for place, (name, output) in enumerate(column_pairs(imputer)):
        schema.types[output] = schema.types.get(name, "double")
        yield _step(imputer, 0, partial(apply, name=name, output=output), place)


def _cast(surrogate: float, kind: str, name: str) -> float:
    """Spark casts an imputer's surrogate to the column's type."""
    whole, single = float(np.trunc(surrogate)), float(np.float32(surrogate))
    if kind == UNKNOWN and not surrogate == whole == single:
        raise InputError(
            f"Its Imputer fills {name!r} with {surrogate!r}, or with {whole:.0f} if the column holds integers, and "
            f"a fitted pipeline does not record the type. Pass input_example: a pandas DataFrame in which {name!r} "
            "has the type that it has on Spark, and no missing value."
        )
    if kind.startswith("decimal"):
        unit = Decimal(1).scaleb(-int(kind[:-1].partition(",")[2]))
        return float(Decimal(repr(surrogate)).quantize(unit, ROUND_HALF_UP, Context(prec=38)))
    return whole if kind in INTEGERS else single if kind == "float" else surrogate


def _string_indexer(indexer: ml.StringIndexerModel, schema: Schema) -> Iterator[Stage]:
    for place, labels in enumerate(indexer.labelsArray):
        apply = partial(
            stage_compiler.index, keys=list(labels), codes=range(len(labels)), keep=_keeps(indexer)
        )
        yield _step(indexer, 0, apply, place)


def _vector_indexer(indexer: ml.VectorIndexerModel, schema: Schema) -> Iterator[Stage]:
    apply = partial(stage_compiler.index_vector, maps=jvm.category_maps(indexer), keep=_keeps(indexer))
    yield _step(indexer, indexer.numFeatures, apply)


def _one_hot(encoder: ml.OneHotEncoderModel, schema: Schema) -> Iterator[Stage]:
    for place, size in enumerate(encoder.categorySizes):
        apply = partial(
            stage_compiler.one_hot, size=size, keep=_keeps(encoder), drop_last=encoder.getDropLast()
        )
        yield _step(encoder, 0, apply, place)


def _index_to_string(converter: ml.IndexToString, schema: Schema) -> Iterator[Stage]:
    if not converter.isSet("labels"):
        raise NotCompilable("IndexToString has no labels of its own")
    yield _step(
        converter,
        0,
        lambda _, head: stage_compiler.relabel(head, converter.getLabels()),
        reads_predictions=True,
    )


def _thresholds(model: Any) -> list[float] | None:
    return (
        model.getOrDefault("thresholds")
        if model.hasParam("thresholds") and model.isSet("thresholds")
        else None
    )


def _linear(model: Any, schema: Schema) -> Iterator[Stage]:
    yield _model(model, lambda _, x: Head(x, np.array([model.intercept]), model.coefficients.toArray()[None]))


def _logistic(model: Any, schema: Schema) -> Iterator[Stage]:
    def apply(builder: Builder, columns: Columns) -> Head:
        weights = model.coefficientMatrix.toArray()
        base = model.interceptVector.toArray()
        classes = stage_compiler.indexes(model.numClasses)
        if len(classes) < 2:
            raise NotCompilable("the training rows had only the class 0")
        if len(base) == 1:
            return Head(
                columns,
                base,
                weights,
                Link.LOGISTIC,
                classes,
                cutoff=stage_compiler.logit(model.getThreshold()),
            )
        thresholds = model.getThresholds() if model.isSet("threshold") else _thresholds(model)
        return stage_compiler.with_thresholds(Head(columns, base, weights, Link.SOFTMAX, classes), thresholds)

    yield _model(model, apply)


def _node(saved: dict[str, Any], counts: bool) -> forests.Node:
    if saved["leftChild"] < 0:
        return forests.Node(saved["impurityStats"] if counts else [float(saved["prediction"])])
    split = saved["split"]
    feature, left, count = split["featureIndex"], split["leftCategoriesOrThreshold"], split["numCategories"]
    if count < 0:
        return forests.Node((), feature, float(left[0]))
    # Spark tests for the shorter side, so an unseen category takes the longer one.
    if len(left) <= count // 2:
        return forests.Node((), feature, 0.0, left)
    return forests.Node((), feature, 0.0, sorted(set(range(count)) - set(left)), members_go_left=False)


def _trees(model: Any, schema: Schema) -> Iterator[Stage]:
    classify = hasattr(type(model), "numClasses")
    is_boosted = type(model).__name__.startswith("GBT")

    def apply(builder: Builder, columns: Columns) -> Head:
        trees = [
            [_node(node, classify and not is_boosted) for node in tree] for tree in jvm.tree_nodes(model)
        ]
        if is_boosted:
            head = forests.boosted(columns, trees, model.treeWeights, classify)
        else:
            head = forests.forest(columns, trees, model.numClasses if classify else 0)
        return stage_compiler.with_thresholds(head, _thresholds(model))

    yield _model(model, apply)


_STAGES: dict[str, Callable[[Any, Schema], Iterator[Stage]]] = {
    "VectorSizeHint": _size_hint,
    "VectorAssembler": _assembler,
    "StandardScalerModel": _standard_scaler,
    "RobustScalerModel": _robust_scaler,
    "MaxAbsScalerModel": _max_abs_scaler,
    "MinMaxScalerModel": _min_max_scaler,
    "ImputerModel": _imputer,
    "StringIndexerModel": _string_indexer,
    "VectorIndexerModel": _vector_indexer,
    "OneHotEncoderModel": _one_hot,
    "IndexToString": _index_to_string,
    "LinearRegressionModel": _linear,
    "LogisticRegressionModel": _logistic,
    **{
        f"{family}{task}Model": _trees
        for family in ("DecisionTree", "RandomForest", "GBT")
        for task in ("Regression", "Classification")
    },
}
