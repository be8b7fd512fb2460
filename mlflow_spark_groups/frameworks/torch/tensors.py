"""From feature columns to the arguments of a network."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from mlflow_spark_groups.columns.arrays import reshape, stack
from mlflow_spark_groups.errors import InputError

Shapes = Mapping[str, Sequence[int]]
_MOST_GUESSES = 200


def read_columns(rows: Mapping[str, Any], shapes: Shapes, allow_text: bool) -> dict[str, np.ndarray]:
    """One array per column, with the rows along its first axis."""
    if unknown := [name for name in shapes if name not in rows]:
        raise InputError(
            f"input_shapes names {unknown[0]!r}, but the features are {list(rows)}. Name one of those."
        )
    arrays = {}
    for name, values in rows.items():
        if values.dtype.kind in "fiub":
            if not isinstance(values, np.ndarray):
                values = (
                    values.to_numpy(np.float64, na_value=np.nan) if values.isna().any() else values.to_numpy()
                )
            arrays[name] = reshape(values, name, shapes.get(name))
        elif allow_text and pd.api.types.infer_dtype(values) == "string":
            arrays[name] = np.asarray(values, object)
        else:
            arrays[name] = stack(values, name, shapes.get(name))
    return arrays


def parameters_for(method: Callable[..., Any], features: Sequence[str]) -> list[str] | None:
    """The parameter that each feature goes to, or None if they are joined into one tensor."""
    declared = inspect.signature(method).parameters.values()
    named = [p for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required = [p.name for p in named if p.default is p.empty]
    if len(features) > 1 and set(features) <= {p.name for p in named}:
        return list(features)
    if len(required) < 2:
        return None
    if len(required) != len(features) or any(
        a != b and a in features for a, b in zip(required, features, strict=True)
    ):
        raise InputError(
            f"The network takes {required}, but the features are {list(features)}. Name the columns after its "
            "parameters, or pass a preprocess function."
        )
    return required


def takes_ids(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())


def guesses(module: nn.Module, features: Sequence[str], shapes: Shapes) -> Iterator[pd.DataFrame]:
    """Rows of zeros, in the shapes and types that the module's layers suggest."""
    widths = dict.fromkeys(layer.in_features for layer in module.modules() if isinstance(layer, nn.Linear))
    dtypes = (np.int64, np.float32) if takes_ids(module) else (np.float32,)
    cells: list[np.ndarray] = [np.zeros((), dtype) for dtype in dtypes] + [
        np.zeros(width, np.float32) for width in widths
    ]
    cells += [np.zeros(size, dtype) for size in (2, 3, 4, 8) for dtype in dtypes]
    choices = [
        [np.zeros(np.prod(shapes[name], dtype=int), d) for d in dtypes] if name in shapes else cells
        for name in features
    ]
    for chosen in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        yield pd.DataFrame(
            {
                name: [cell if cell.ndim else cell.item()] * 2
                for name, cell in zip(features, chosen, strict=True)
            }
        )


def to_numpy(result: Any) -> Any:
    """A tensor, or a tuple or dict of them, as NumPy arrays."""
    if isinstance(result, torch.Tensor):
        return (result.float() if result.dtype in (torch.bfloat16, torch.float16) else result).numpy(
            force=True
        )
    if isinstance(result, Mapping):
        return {name: to_numpy(part) for name, part in result.items()}
    if isinstance(result, tuple | list) and result and all(hasattr(part, "shape") for part in result):
        fields = getattr(result, "_fields", [f"_{i}" for i in range(len(result))])
        return {name: to_numpy(part) for name, part in zip(fields, result, strict=True)}
    return np.asarray(result)
