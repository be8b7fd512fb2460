"""Histogram boosting as format 1 stored it, with leaves and thresholds XORed with those of the program."""

from itertools import chain
from typing import Any

import numpy as np

from mlflow_spark_groups.compiled.program import Trees


def restore_nodes(model: Any, trees: Trees) -> None:
    """Undo the XOR, in place, in an estimator that has just been unpickled."""
    end = 0
    for predictor in chain.from_iterable(model._predictors):
        start, end = end, end + len(predictor.nodes)
        for field, mask in (("value", trees.values[:, 0]), ("num_threshold", trees.threshold)):
            bits = predictor.nodes[field].view(np.uint64)
            bits ^= mask[start:end].view(np.uint64)
