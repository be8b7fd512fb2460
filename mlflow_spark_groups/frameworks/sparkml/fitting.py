"""A Spark ML estimator, wired to a job's columns and fitted on one DataFrame."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pyspark.ml import Estimator, Model, PipelineModel
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from mlflow_spark_groups.columns.column import Column, names
from mlflow_spark_groups.columns.names import quoted
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.frameworks.sparkml import pipelines
from mlflow_spark_groups.mleap import stage_compiler
from mlflow_spark_groups.mleap.bundle import Bundle

# The columns of the frames that a recipe takes, beside `feature(i)`.
TRUTH, WEIGHT = "__truth", "__weight"
MOST_CLASSES = 100  # Spark ML's own limit
_PARSERS: dict[str, Callable[[str], Any]] = {  # from a string indexer's label back to the column's type
    "string": str,
    "boolean": lambda label: label == "true",
    **dict.fromkeys(pipelines.INTEGERS, int),
}


def feature(place: int) -> str:
    """Spark ML reads a dot in a name as a field, so columns go by position where the estimator allows."""
    return f"__feature{place}"


class Fit(NamedTuple):
    model: Model
    bundle: Bundle
    params: dict[str, Any] | None  # that a search chose


class Recipe:
    """Raises ``InputError`` for an estimator that no group could be fitted with."""

    def __init__(
        self, estimator: Estimator, features: Sequence[Column], target: str, weighted: bool, seed: int
    ) -> None:
        self._estimator, self._features, self._target = estimator, features, target
        parts = pipelines.members(estimator)
        if odd := [type(part).__name__ for part in parts if not pipelines.will_compile(part)]:
            raise InputError(
                f"A pack scores Spark ML models without a JVM, and {odd[0]} has no compiled form. "
                "Change that stage, or apply it to the data first."
            )
        predictors = [part for part in parts if part.hasParam("predictionCol")]
        if len(predictors) != 1:
            raise InputError(f"The estimator has {len(predictors)} regressors and classifiers. Give it one.")
        self._predictor = predictor = predictors[0]
        self.classifies = predictor.hasParam("rawPredictionCol")

        # Spark's default seed is a hash that changes from process to process.
        seeded = (part for part in (estimator, *parts) if part.hasParam("seed") and not part.isSet("seed"))
        self._params: dict[Any, Any] = {part.getParam("seed"): seed for part in seeded}
        if weighted:
            self._params[predictor.weightCol] = WEIGHT

        read = pipelines.outside_columns(parts)
        self._indexes_label = target in read
        read = [name for name in read if name != target]
        self._assembler = None
        if len(read) == 1 and read[0] not in names(features):
            inputs = [feature(i) for i in range(len(features))]
            self._assembler = VectorAssembler(inputCols=inputs, outputCol=read[0])
        elif absent := [name for name in read if name not in names(features)]:
            raise InputError(
                f"The estimator reads the column {absent[0]!r}, but the features are {names(features)}. "
                "Add it to them."
            )
        elif predictor.getLabelCol().lower() in map(str.lower, read):
            raise InputError(
                f"The feature {predictor.getLabelCol()!r} is also labelCol. Set another labelCol."
            )
        self._names = {
            i: feature(i) if self._assembler else column.name
            for i, column in enumerate(features)
            if self._assembler or column.name in read
        }

    def _inputs(self, rows: DataFrame) -> DataFrame:
        def value(place: int) -> Any:
            column = F.col(feature(place))
            return array_to_vector(column) if self._features[place].width else column

        chosen = [value(place).alias(name) for place, name in self._names.items()]
        inputs = rows.select(*chosen, *(name for name in (TRUTH, WEIGHT) if name in rows.columns))
        return self._assembler.transform(inputs) if self._assembler else inputs

    def fit(self, rows: DataFrame) -> Fit:
        inputs, label, classes = self._inputs(rows), self._predictor.getLabelCol(), []
        if self._indexes_label:
            inputs = inputs.withColumn(self._target, F.col(TRUTH))
        elif self.classifies:
            classes = sorted(row[0] for row in rows.select(TRUTH).distinct().take(MOST_CLASSES + 1))
            if len(classes) > MOST_CLASSES:
                raise ValueError(f"the target has more than {MOST_CLASSES} classes")
            codes = F.create_map(
                *(F.lit(part) for pair in zip(classes, range(len(classes)), strict=True) for part in pair)
            )
            inputs = inputs.withColumn(label, codes[F.col(TRUTH)].cast("double"))
        else:
            inputs = inputs.withColumn(label, F.col(TRUTH).cast("double"))
        model = self._estimator.fit(inputs, self._params)
        if self._indexes_label:
            classes = self._indexed_labels(model, dict(rows.dtypes)[TRUTH])
        return Fit(model, self._bundle(model, dict(inputs.dtypes), classes), _chosen(model))

    def _indexed_labels(self, model: Model, kind: str) -> list[Any]:
        indexed = pipelines.label_indexer(pipelines.members(model), self._predictor.getLabelCol())
        if not indexed or indexed[0] != self._target or not self.classifies:
            raise ValueError(
                f"a stage reads the target {self._target!r}, and not to index a classifier's labels"
            )
        return list(map(_PARSERS.get(kind, float), indexed[1]))

    def _bundle(self, model: Model, types: dict[str, str], classes: list[Any]) -> Bundle:
        features = {name: self._features[place] for place, name in self._names.items()}
        schema = pipelines.Schema(
            types, {name: column.width for name, column in features.items() if column.width}
        )
        whole = PipelineModel([self._assembler, model]) if self._assembler else model
        linked = stage_compiler.link(pipelines.stages_of(whole, schema))
        linked = linked.reading_numbers(
            [name for name, column in features.items() if column.type != "string"]
        )
        head = stage_compiler.relabel(linked.program.head, classes) if classes else linked.program.head
        columns = {features[name].name: width for name, width in linked.columns.items()}
        return Bundle(replace(linked.program, head=head), columns)

    def predict(self, fit: Fit, rows: DataFrame) -> DataFrame:
        """The truth, any weight and, last, Spark's own prediction: a value, or the index of a class."""
        kept = [name for name in (TRUTH, WEIGHT) if name in rows.columns]
        scored = fit.model.transform(self._inputs(rows))
        return scored.select(*kept, quoted(self._predictor.getPredictionCol()))


def _chosen(model: Any) -> dict[str, Any] | None:
    if not hasattr(model, "bestModel"):
        return None
    scores = model.avgMetrics if hasattr(model, "avgMetrics") else model.validationMetrics
    best = (max if model.getEvaluator().isLargerBetter() else min)(range(len(scores)), key=scores.__getitem__)
    return {param.name: value for param, value in model.getEstimatorParamMaps()[best].items()}
