"""A program's steps as the nodes of a bundle."""

from __future__ import annotations

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np

from mlflow_spark_groups.compiled.program import REFUSE, Columns, NotCompilable, Op, Program, Step
from mlflow_spark_groups.mleap.archive import attribute, tensor_shape
from mlflow_spark_groups.mleap.bundle import makers
from mlflow_spark_groups.mleap.ops import OPERATIONS

_OPERATION = {op: name for name, op in OPERATIONS.items()}


class Nodes:
    """The files of a pipeline. Folders get names of our own, so that no column's name becomes a path."""

    def __init__(self, inputs: Mapping[str, int]) -> None:
        self.files: dict[str, str] = {}
        self.names: list[str] = []
        self._taken = set(inputs)

    def column(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def model(self, folder: str, op: str, /, **attributes: Any) -> None:
        values = {name: attribute(value) for name, value in attributes.items()}
        self.files[f"{folder}/model.json"] = json.dumps({"op": op, "attributes": values}, allow_nan=False)

    def shape(self, folder: str, name: str, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        sockets = {
            side: [{"port": port, "name": column} for port, column in ports.items()]
            for side, ports in (("inputs", inputs), ("outputs", outputs))
        }
        self.files[f"{folder}/node.json"] = json.dumps({"name": name, "shape": sockets})

    def add(
        self, op: str, inputs: Mapping[str, str], outputs: Mapping[str, str], /, **attributes: Any
    ) -> str:
        """Gives the node's folder."""
        self.names.append(name := f"{op}_{len(self.names)}")
        folder = f"root/{name}.node"
        self.model(folder, op, **attributes)
        self.shape(folder, name, inputs, outputs)
        return folder

    def step(
        self, op: str, source: str, ports: tuple[str, str] = ("input", "output"), /, **attributes: Any
    ) -> str:
        """Add a node with one input and one output, and give the output's name."""
        output = self.column(f"{op}_{len(self.names)}")
        self.add(op, {ports[0]: source}, {ports[1]: output}, **attributes)
        return output

    def assemble(self, parts: list[tuple[str, int]]) -> str:
        shapes = [
            {"base": "tensor", "isNullable": False, "tensorShape": tensor_shape(width)}
            if width
            else {"base": "scalar", "isNullable": False}
            for _, width in parts
        ]
        output = self.column(f"vector_assembler_{len(self.names)}")
        inputs = {f"input{i}": name for i, (name, _) in enumerate(parts)}
        self.add(
            "vector_assembler",
            inputs,
            {"output": output},
            input_shapes={"type": "list", "data_shape": shapes},
        )
        return output


class ColumnWriter:
    """Writes the nodes that make a column when it is first asked for, as a scalar or within a vector."""

    def __init__(self, program: Program, inputs: Mapping[str, int], nodes: Nodes) -> None:
        self._nodes, self._makers = nodes, makers(program)
        self._scalars: dict[int, str] = {}
        self._vectors: dict[Columns, str] = {}
        self._blocks: dict[int, Columns] = {}  # a column that only exists within a vector -> that vector
        start = 0
        for name, width in inputs.items():
            if width:
                block = tuple(range(start, start + width))
                self._vectors[block] = name
                self._blocks.update(dict.fromkeys(block, block))
            else:
                self._scalars[start] = name
            start += width or 1
        for column, (step, place) in self._makers.items():
            if step.op == Op.ONE_HOT:
                self._blocks[column] = (
                    self._blocks[column - 1] if place else tuple(range(column, column + step.flag))
                )

    def vector(self, columns: Columns) -> str:
        if columns not in self._vectors:
            runs = [(kind, tuple(run)) for kind, run in groupby(columns, self._kind)]
            if len(runs) == 1 and runs[0][0] is not None:
                self._vectors[columns] = self._whole(columns)
            else:
                parts: list[tuple[str, int]] = []
                for kind, run in runs:
                    parts += (
                        [(self.scalar(at), 0) for at in run]
                        if kind is None
                        else [(self.vector(run), len(run))]
                    )
                self._vectors[columns] = self._nodes.assemble(parts)
        return self._vectors[columns]

    def _kind(self, column: int) -> tuple[str, int] | None:
        """Adjacent columns with equal results share one vector node. None means that a scalar node is needed."""
        if column in self._blocks:
            return "block", self._blocks[column][0]
        if column in self._makers and (op := self._makers[column][0].op) <= Op.DIVIDE:
            return None if op == Op.DIVIDE and self._value(column) == 0 else ("op", op)
        return None

    def _value(self, column: int) -> float:
        step, place = self._makers[column]
        return float(step.values[place])

    def _whole(self, columns: Columns) -> str:
        if block := self._blocks.get(columns[0]):
            if columns == block:
                return self._one_hot(self._makers[block[0]][0])
            return self._nodes.step(
                "vector_slicer",
                self.vector(block),
                indices={"type": "list", "long": [at - block[0] for at in columns]},
                names=[],
                named_indices=[],
                input_size={"int": len(block)},
            )
        made = [self._makers[at] for at in columns]
        op, values = made[0][0].op, np.array([self._value(at) for at in columns])
        source = self.vector(tuple(step.sources[place] for step, place in made))
        if op == Op.MULTIPLY:
            return self._nodes.step("elementwise_product", source, scaling_vec=values)
        if op == Op.DIVIDE:  # multiplies by 1 / std, a rounding away; trees have their scaling folded in
            return self._nodes.step("standard_scaler", source, std=values)
        return self._nodes.step("standard_scaler", source, mean=-values if op == Op.ADD else values)

    def scalar(self, column: int) -> str:
        if column not in self._scalars:
            self._scalars[column] = self._scalar(column)
        return self._scalars[column]

    def _scalar(self, column: int) -> str:
        if column in self._blocks:
            source, ports = self.vector((column,)), ("features", "prediction")
            return self._nodes.step(
                "linear_regression", source, ports, coefficients=np.ones(1), intercept=0.0
            )
        step, place = self._makers[column]
        source = self.scalar(step.sources[place])
        if step.op in _OPERATION:
            return self._arithmetic(source, step.op, self._value(column))
        if step.op == Op.FILL:
            return self._impute(source, self._value(column))
        if step.op == Op.AS_MISSING:
            return self._impute(source, np.nan, missing_value=self._value(column))
        if step.op == Op.IS_MISSING:
            return self._map_numbers(source, {}, 1.0, 0.0)
        if step.op != Op.LOOKUP:
            raise NotCompilable(f"MLeap has no op for the step {step.op.name} here")
        missing, unknown, *rest = step.values.tolist()
        if not step.words:
            pairs = zip(rest[len(rest) // 2 :], rest[: len(rest) // 2], strict=True)
            return self._map_numbers(source, dict(pairs), missing, unknown)
        if missing != REFUSE and not np.array_equal(missing, unknown, equal_nan=True):
            raise NotCompilable("an encoder treats missing text otherwise than unseen text, and MLeap cannot")
        return self._map(source, dict(zip(step.words, rest, strict=True)), unknown)

    def _arithmetic(self, source: str, op: Op, value: float) -> str:
        if np.isinf(value) and op == (Op.AT_MOST if value > 0 else Op.AT_LEAST):
            return source
        return self._nodes.step(
            "math_binary", source, ("input_a", "output"), operation=_OPERATION[op], db=value
        )

    def _impute(self, source: str, value: float, **marker: float) -> str:
        return self._nodes.step("imputer", source, surrogate_value=value, strategy="mean", **marker)

    def _map_numbers(self, source: str, results: dict[float, float], missing: float, unknown: float) -> str:
        """MLeap looks a number up by its text. Adding zero makes any number a double, and -0.0 zero."""
        for key in results:
            if key and not (1e-3 <= abs(key) < 1e7 and float(f"{key:.10g}") == key):
                raise NotCompilable(
                    f"an encoder has the category {key!r}, and MLeap finds a number only if it has at most "
                    "10 digits and a size from 0.001 to under 10,000,000"
                )
        labels = {repr(key + 0.0): result for key, result in results.items()}
        if missing != REFUSE or unknown != REFUSE:
            labels["NaN"] = unknown if missing == REFUSE else missing
        return self._map(self._arithmetic(source, Op.ADD, 0.0), labels, unknown)

    def _map(self, source: str, results: dict[str, float], unknown: float) -> str:
        results = {label: result for label, result in results.items() if result != REFUSE}
        policy = "error" if unknown == REFUSE else "keep"
        if sorted(results.values()) == list(range(len(results))) and unknown in (REFUSE, len(results)):
            return self._nodes.step(
                "string_indexer",
                source,
                ("input0", "output0"),
                labels_length={"int": 1},
                labels_array_0=sorted(results, key=results.__getitem__),
                handle_invalid=policy,
            )
        return self._nodes.step(
            "string_map",
            source,
            labels=list(results),
            values=list(results.values()),
            handle_invalid=policy,
            default_value=0.0 if unknown == REFUSE else unknown,
        )

    def _one_hot(self, step: Step) -> str:
        source = self.scalar(step.sources[0])
        maker = self._makers.get(step.sources[0])
        if not maker or maker[0].op != Op.LOOKUP or np.isnan(maker[0].values).any():
            source = self._impute(source, -1.0)  # MLeap's encoder throws on NaN
        return self._nodes.step(
            "one_hot_encoder",
            source,
            ("input0", "output0"),
            category_sizes={"type": "list", "int": [int(step.flag)]},
            handle_invalid="keep",
            drop_last=True,
        )
