"""PyTorch: a module is stored as its pickle plus its tensors, and scored in batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from mlflow_spark_groups.compiled.layout import Flat
from mlflow_spark_groups.errors import import_extra
from mlflow_spark_groups.frameworks.base import Framework
from mlflow_spark_groups.internals.pandas import columns_of
from mlflow_spark_groups.pack.code.pickling import Needs

import_extra("torch", "torch")

from mlflow_spark_groups.frameworks.torch import serialization, tensors  # noqa: E402
from mlflow_spark_groups.frameworks.torch.scoring_module import Network  # noqa: E402


class Torch(Framework):
    kind = "torch"
    default_method = "forward"
    takes_columns = True

    def dump(self, model: Any, flat: Flat | None, needs: Needs) -> bytes:
        return serialization.dump(model, needs)

    def load(self, data: bytes, flat: Flat | None, classes: Sequence[Any]) -> Any:
        return serialization.load(data, serialization.tensors_of(data))

    def classes(self, model: Any) -> Sequence[Any]:
        return ()

    def examples(
        self, model: Any, features: Sequence[str], settings: Mapping[str, Any]
    ) -> Iterator[pd.DataFrame]:
        return tensors.guesses(model, features, settings.get("input_shapes", {}))

    def prepare(self, model: Any, settings: Mapping[str, Any]) -> Network:
        return Network(model, settings)

    def predict(self, model: Network, rows: Any, method: str, settings: Mapping[str, Any]) -> Any:
        return model.predict(rows if isinstance(rows, dict) else columns_of(rows), method)


FRAMEWORK = Torch()
