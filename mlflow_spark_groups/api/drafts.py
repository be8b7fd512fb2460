"""What `train` and `log_model` share: how the models will be called, and the pack that they make."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import Draft, Part
from mlflow_spark_groups.pack.code import needs as pack_code
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring.predictor import label_output
from mlflow_spark_groups.scoring.results import PROBA, check_on_unknown

Functions = dict[str, Callable[..., Any]]
_FUNCTIONS = ("predict", "preprocess", "postprocess")
_NETWORK_SETTINGS = ("batch_size", "input_shapes", "device", "precision")


def take_calling(arguments: dict[str, Any], on_unknown: str | None) -> tuple[Spec, Functions]:
    """Remove the options on how models are called from ``arguments``. The spec has no columns yet."""
    functions = {name: own for name in _FUNCTIONS if (own := arguments.pop(name, None)) is not None}
    settings = {name: own for name in _NETWORK_SETTINGS if (own := arguments.pop(name, None)) is not None}
    for name, function in functions.items():
        if not callable(function):
            raise InputError(
                f"{name} is {function!r}. Pass a function; to choose a model's method, pass method=."
            )
    if settings or functions.keys() - {"predict"}:
        from mlflow_spark_groups.frameworks.torch.settings import check

        settings = check(settings)
    spec = Spec(
        keys=[],
        features=[],
        has_predict="predict" in functions,
        method=arguments.pop("method", None) or "",
        on_unknown=check_on_unknown(on_unknown or "error"),
        whole_groups=bool(arguments.pop("whole_groups", False)),
        scoring_only=bool(arguments.pop("scoring_only", False)),
        settings=settings,
    )
    if spec.has_predict and (spec.scoring_only or spec.method):
        other = "method" if spec.method else "scoring_only"
        raise InputError(f"A predict function and {other} exclude each other. Pass one of them.")
    return spec, functions


def draft(
    spec: Spec,
    whole: Part,
    functions: Mapping[str, Any] | None,
    archive: bytes | None,
    facts: dict[str, str],
    earlier: Pack | None = None,
) -> Draft:
    """Put together what the writers made. ``earlier`` is a pack that some of the entries come from."""
    method = spec.method or whole.method or (earlier.spec.method if earlier else "predict")
    spec = replace(
        spec, outputs=whole.outputs, method=method, whole_groups=spec.whole_groups or whole.whole_groups
    )
    if whole.classes:
        if method not in ("predict", PROBA):
            raise InputError(
                f"method is {method!r}. For classifiers use 'predict' or {PROBA!r}, or pass predict=."
            )
        classes, label = label_output(whole.classes)
        spec = replace(spec, classes=classes, outputs=[label])
    table = groups_table.in_order(groups_table.join(whole.records), spec.keys)
    files, libraries, python = pack_code.gather(spec, whole.modules, functions, archive, earlier, table)
    return Draft(spec, table, whole.shards, whole.unpacked_bytes, libraries, python, facts, files)
