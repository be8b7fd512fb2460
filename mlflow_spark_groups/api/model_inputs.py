"""The input columns of models that were fitted elsewhere, from the models, an example, or the pack they came from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.columns.column import Column, names, parts_of
from mlflow_spark_groups.columns.conversion import NULLS, UNSEEN, dense_vectors
from mlflow_spark_groups.columns.names import Names, as_names, locate
from mlflow_spark_groups.columns.restored import Values
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.internals.pandas import columns_of
from mlflow_spark_groups.pack.manifest import FUNCTIONS, Spec
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.traits import PROBA
from mlflow_spark_groups.scoring.calling import Calling

MADE_UP_ROWS = 400  # that a model is tried on: enough to show a year's lag in daily rows


def first_spec(
    model: object, spec: Spec, features: Names, example: pd.DataFrame | None, source: Pack | None
) -> Spec:
    """Add the features to a spec that names the keys and the order, and give the columns their types."""
    framework = frameworks.of(model)
    listed = as_names(
        "features", _feature_names(model, spec, example, source) if features is None else features
    )
    known = {name: Column(name, "array", width=width) for name, width in framework.widths(model).items()}
    known |= (
        {column.name: column for column in (*source.spec.features, *source.spec.order_by)} if source else {}
    )
    columns, order = (
        [known.get(n) or _describe(n, example) for n in given] for given in (listed, names(spec.order_by))
    )
    if example is not None and not known and framework.features(model) is None:
        cells = {c.name: dense_vectors(example[c.name].to_numpy())[0] for c in columns if c.type == "array"}
        spread = [
            replace(c, width=np.size(cells[c.name]), spread=True) if c.name in cells else c for c in columns
        ]
        if getattr(model, "n_features_in_", None) == len(parts_of(spread)):  # it was fitted on a matrix
            columns = spread
    return replace(spec, features=columns, order_by=order)


def _feature_names(model: object, spec: Spec, example: pd.DataFrame | None, source: Pack | None) -> list[str]:
    framework, shown = frameworks.of(model), [] if example is None else list(example.columns)
    if source:
        return names(source.spec.features)
    if (named := framework.features(model)) is not None:
        true_names = dict(
            zip(framework.spellings(model, list(map(str, shown))), shown, strict=True)
        )  # for LightGBM
        named = [name for name in named if name != "const" or not spec.has_predict]  # which the function adds
        return [name if name in shown else true_names.get(name, name) for name in named]
    if example is None and not spec.has_predict:
        raise InputError(
            f"{type(model).__name__} does not name its input columns. Pass features=[...], in the order "
            "in which it was fitted."
        )
    return [name for name in shown if name not in names(spec.keys + spec.order_by)]


def _describe(name: str, example: pd.DataFrame | None) -> Column:
    if example is None:
        return Column(name)
    values = example.iloc[:, locate([name], example.columns.tolist())[0]]
    if values.dtype == object and any(np.ndim(cell) for cell in dense_vectors(values.to_numpy())[:1]):
        return Column(name, "array")
    column = Column.of(name, pa.array(values, from_pandas=True).type, values.dtype)
    if column.type != "string" or values.dtype != object:
        return column
    nulls = values[values.isna()].tolist()
    return replace(
        column, null=next((w for w, null in NULLS.items() if nulls[0] is null), "nan") if nulls else UNSEEN
    )


def following(source: Pack, spec: Spec, calling: Calling) -> Spec:
    """Call a model that was taken from a pack as that pack does, unless the user has said how."""
    theirs, has_functions = source.spec, source.manifest.file(FUNCTIONS)
    if theirs.freq and not calling.has_predict:
        raise InputError(
            "It is a forecaster, whose dates only its pack knows. Log the loaded pack itself, after drop or merge."
        )
    is_usual = theirs.method in ("predict", "forward", PROBA) or theirs.only_transforms
    if (has_functions or not is_usual) and not (calling.functions or calling.method):
        how = "its own functions" if has_functions else f"method={theirs.method!r}"
        raise InputError(
            f"It comes from a pack that calls them through {how}, and would now be called otherwise. Pass the same "
            "predict, method, preprocess or postprocess again, or log the loaded pack itself."
        )
    if source.manifest.counts.get("pooled") and not (calling.functions or calling.method):
        raise InputError(
            "It comes from a pack that blends each model with its parents, and would now predict alone. Log the "
            "loaded pack itself, after drop or merge. If the models are meant to predict alone, pass method='predict'."
        )
    known = {column.name: column for column in theirs.features}
    for column in spec.features:
        if change := column.change_to(known.get(column.name, column)):
            raise InputError(
                f"The models come from packs that were trained on different types of {column.name!r}: the column "
                f"{change}. Keep them in separate packs."
            )
    return replace(
        spec,
        features=[
            known.get(column.name, column) if column.type == "any" else column for column in spec.features
        ],
        order_by=spec.order_by or theirs.order_by,
        optional_order=spec.optional_order or theirs.optional_order,
        whole_groups=spec.whole_groups or theirs.whole_groups,
        settings=theirs.settings | spec.settings,
    )


def accepting(model: object, spec: Spec) -> Spec:
    """Refuse a model that was not fitted on the spec's features, and note how it spells a null."""
    framework, features = frameworks.of(model), names(spec.model_features)
    framework.check_fitted(model)
    named = framework.features(model)
    if named is not None and not set(named) <= set(framework.spellings(model, features)):
        raise InputError(
            f"It was fitted on {named}, but the features are {features}. Name them all in features."
        )
    if named is None and (count := getattr(model, "n_features_in_", len(features))) != len(features):
        raise InputError(f"It was fitted on {count} features, but they are {features}. Name them all.")
    if not (spellings := framework.null_spellings(model)):
        return spec
    # An imputer that looks for NaN is the default and proves little, so None and pd.NA win.
    is_open = [
        column.null in (None, UNSEEN, "nan") and column.type in ("any", "string") for column in spec.features
    ]
    pairs = zip(spec.features, is_open, strict=True)
    return replace(
        spec, features=[replace(c, null=spellings.get(c.name, c.null)) if o else c for c, o in pairs]
    )


def samples(
    model: object, key: Mapping[str, object], spec: Spec, example: pd.DataFrame | None
) -> Iterator[pd.DataFrame]:
    """Rows to try a model on. An example is short and may be constant, so a long, varied version comes first."""
    random, shown = np.random.default_rng(0), spec.shown
    guesses = (
        frameworks.of(model).examples(model, names(shown), spec.settings) if example is None else [example]
    )
    for given in guesses:
        locate(names(shown), list((given := given.assign(**key)).columns))
        typed = (
            shown if example is not None else [Column(column.name) for column in shown]
        )  # guesses are all zeros
        rows = Values.restore(columns_of(given), typed).frame(names(parts_of(typed)), slice(None))
        varied = rows.take(np.arange(max(MADE_UP_ROWS, len(rows))) % len(rows))
        for name, dtype in varied.dtypes.items():
            if dtype.kind == "f" and name not in key:
                noise = np.r_[np.zeros(len(rows)), random.uniform(0, 1, len(varied) - len(rows))]
                varied = varied.assign(**{name: (varied[name] + noise).astype(dtype)})
        order = [name for name in names(spec.order_by) if name in rows]
        yield from (
            frame.sort_values(order, ignore_index=True).reset_index(drop=True) for frame in (varied, rows)
        )
