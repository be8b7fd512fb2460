"""What `train` and `log_model` share: how the models will be called, and the pack that they make."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.flavor.requirements import libraries_of
from mlflow_spark_groups.frameworks import pickling
from mlflow_spark_groups.pack import code, groups
from mlflow_spark_groups.pack.manifest import FUNCTIONS, USER_CODE, Spec
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.writer import Draft, Part
from mlflow_spark_groups.scoring.own import label_output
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


def user_code(code_paths: Any, earlier: Pack | None) -> bytes | None:
    if code_paths:
        return code.archive(code_paths)
    return earlier.read_file(USER_CODE) if earlier else None


def draft(
    spec: Spec,
    whole: Part,
    functions: Mapping[str, Any],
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
    files = {FUNCTIONS: pickling.dumps(dict(functions), whole.modules)} if functions else {}
    files |= {USER_CODE: archive} if archive and not spec.scoring_only else {}
    libraries, python = {}, earlier.manifest.python if earlier else None
    if pickling.BYTECODE in whole.modules:
        if python not in (None, pickling.PYTHON):
            raise InputError(
                f"base holds code for Python {python}, and this is {pickling.PYTHON}. Train without base."
            )
        python = pickling.PYTHON
        whole.modules.remove(pickling.BYTECODE)
    if not spec.scoring_only:
        installed = (
            name
            for name in whole.modules
            if name not in sys.modules or pickling.is_installed(sys.modules[name])
        )
        libraries = (earlier.manifest.libraries if earlier else {}) | libraries_of(installed)
    table = groups.in_order(groups.join(whole.records), spec.keys)
    return Draft(spec, table, whole.shards, whole.unpacked_bytes, libraries, python, facts, files)
