"""Forecasters: models of one series, which are asked by date. Each library has one adapter file here.

An adapter is named after its library's package, subclasses `Library`, and assigns an instance to ``LIBRARY``.
These are not `Framework`s, since a user's fit function may return the same models, and they are then plain pickles.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlflow_spark_groups.compiled.layout import Flat
from mlflow_spark_groups.frameworks.base import Framework
from mlflow_spark_groups.frameworks.forecaster.library import quiet
from mlflow_spark_groups.frameworks.forecaster.stored import Forecaster
from mlflow_spark_groups.pack.code import pickling
from mlflow_spark_groups.pack.code.pickling import Needs


class ForecasterFramework(Framework):
    """Stores a `Forecaster`: a library's model, with the series that it was fitted on."""

    kind = "forecaster"
    package = __name__

    def dump(self, model: Forecaster, flat: Flat | None, needs: Needs) -> bytes:
        return pickling.dumps(model.to_dict(), needs)

    def load(self, data: bytes, flat: Flat | None, classes: Sequence[Any]) -> Forecaster:
        with quiet("prophet.plot"):  # as it is imported, it reports each plotting library that is absent
            return Forecaster.from_dict(pickling.loads(data))

    def library_model(self, model: Forecaster) -> Any:
        return model.model


FRAMEWORK = ForecasterFramework()
