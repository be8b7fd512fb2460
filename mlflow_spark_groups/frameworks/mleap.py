"""MLeap: a loaded bundle is already a program, so it is stored without a pickle."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mlflow_spark_groups.compiled.layout import Flat, unflatten
from mlflow_spark_groups.compiled.program import Builder, Head, NotCompilable, Op
from mlflow_spark_groups.frameworks.base import Framework, Table
from mlflow_spark_groups.mleap.bundle import Bundle, graft
from mlflow_spark_groups.pack.code.pickling import Needs

# Release 0.1 defined Bundle under this name, which is in the pickles of users' objects that hold one.
sys.modules[f"{__name__}.bundle"] = sys.modules[Bundle.__module__]


class MLeap(Framework):
    """An entry is a program, plus the names and widths of its input columns as JSON."""

    kind = "mleap"
    package = "mlflow_spark_groups.mleap"
    pickled = False
    self_scoring = True

    def bundle(self, model: Any) -> Bundle:
        return model

    def columns(self, model: Any) -> dict[str, int]:
        return model.columns

    def compile(self, model: Any, builder: Builder, table: Table) -> Head:
        bundle = self.bundle(model)
        if len(table.columns) != bundle.program.inputs:
            raise NotCompilable(f"it reads {bundle.program.inputs} values, not {len(table.columns)}")
        # This step checks nothing. Its sources tell `load` which of the pack's features the model reads.
        builder.add(Op.REQUIRE, table.columns)
        return graft(bundle.program, builder, dict(enumerate(table.columns)))

    def dump(self, model: Any, flat: Flat | None, needs: Needs) -> bytes:
        return json.dumps(self.columns(model)).encode()

    def load(self, data: bytes, flat: Flat | None, classes: Sequence[Any]) -> Bundle:
        assert flat is not None
        program = unflatten(flat, classes)
        inputs = program.steps[0].sources
        builder = Builder(len(inputs))
        head = graft(program, builder, {column: place for place, column in enumerate(inputs)}, start=1)
        return Bundle(builder.finish(head), json.loads(data))

    def features(self, model: Any) -> list[str]:
        return list(self.columns(model))

    def widths(self, model: Any) -> dict[str, int]:
        return {name: width for name, width in self.columns(model).items() if width}

    def classes(self, model: Any) -> Sequence[Any]:
        return self.bundle(model).program.head.classes

    def predict(self, model: Any, rows: pd.DataFrame, method: str, settings: Mapping[str, Any]) -> Any:
        return getattr(self.bundle(model), method)(rows)


FRAMEWORK = MLeap()
