"""How a pack's models are called. It is settled, and checked, before any model is fitted or packed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.compiled.program import METHODS
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.traits import PROBA, TRANSFORM
from mlflow_spark_groups.scoring.results import check_on_unknown

_FUNCTIONS = ("predict", "preprocess", "postprocess")
_NETWORK_SETTINGS = ("batch_size", "input_shapes", "device", "precision")


@dataclass(frozen=True)
class Calling:
    method: str  # empty for each model's usual one
    functions: Mapping[str, Callable[..., object]]
    settings: dict[str, Any]  # for networks
    on_unknown: str
    whole_groups: bool
    scoring_only: bool

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Calling:
        """Pick these options out of all the arguments of a public call."""
        functions = {name: options[name] for name in _FUNCTIONS if options[name] is not None}
        settings = {name: options[name] for name in _NETWORK_SETTINGS if options[name] is not None}
        for name, function in functions.items():
            if not callable(function):
                raise InputError(
                    f"{name} is {function!r}. Pass a function; to choose a model's method, pass method=."
                )
        if settings or functions.keys() - {"predict"}:
            from mlflow_spark_groups.frameworks.torch.options import check

            settings = check(settings)
        for other in ("method", "scoring_only"):
            if options[other] and "predict" in functions:
                raise InputError(f"A predict function and {other} exclude each other. Pass one of them.")
        on_unknown = check_on_unknown(options["on_unknown"] or "error")
        flags = bool(options["whole_groups"]), bool(options["scoring_only"])
        return cls(options["method"] or "", functions, settings, on_unknown, *flags)

    @property
    def has_predict(self) -> bool:
        return "predict" in self.functions

    @property
    def spec_fields(self) -> dict[str, Any]:
        """What the manifest's spec records of this."""
        recorded = {name: value for name, value in vars(self).items() if name != "functions"}
        return recorded | {"has_predict": self.has_predict}

    @property
    def not_compiled(self) -> str | None:
        """Why no model is compiled, if so."""
        if self.has_predict:
            return "the pack has a predict function"
        return None if self.method in ("", *METHODS) else f"the pack's method is {self.method}"

    def usual_method(self, model: object) -> str:
        """What is called if the user names no method."""
        framework = frameworks.of(model)
        if self.has_predict or framework.self_scoring or hasattr(model, framework.default_method):
            return framework.default_method
        return TRANSFORM if hasattr(model, TRANSFORM) else framework.default_method

    def check(self, model: object, method: str, classifies: bool) -> None:
        """Refuse an estimator or a fitted model that cannot be called in this way."""
        if self.has_predict:
            return
        if classifies and method not in ("predict", PROBA):
            raise InputError(
                f"method is {method!r}. For classifiers use 'predict' or {PROBA!r}, or pass predict=."
            )
        if not hasattr(model, method):
            raise InputError(f"{type(model).__name__} has no method {method!r}. Pass method= or predict=.")
