"""Trees as Spark ML and MLeap define them, as heads."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mlflow_spark_groups.compiled.program import Columns, Head, Link, NotCompilable, Trees
from mlflow_spark_groups.mleap.stage_compiler import indexes


class Node(NamedTuple):
    """A leaf or a split. A row goes left if it is at most the threshold, so NaN goes right."""

    values: Sequence[float] = ()
    feature: int = -1
    threshold: float = 0.0
    categories: Sequence[float] | None = None
    members_go_left: bool = True


def _join(trees: Iterable[Iterable[Node]], features: int, leaf_width: int) -> Trees:
    """Each tree's nodes come in pre-order, left child first."""
    # Typed arrays take a tenth of what an object per node would.
    split_features, children, thresholds, leaves = array("q"), array("q"), array("d"), array("d")
    sizes, categories = [], {}
    for tree in trees:
        root, waiting = len(thresholds), [-1]  # places in `children`, which has two for each node
        for at, node in enumerate(tree, root):
            if not waiting:
                raise NotCompilable("a tree has nodes after its last leaf")
            if (place := waiting.pop()) >= 0:
                children[place] = at - root
            if node.feature >= features:
                raise NotCompilable(f"a tree splits on feature {node.feature}, and there are only {features}")
            if node.feature >= 0:
                first = 0 if node.members_go_left else 1  # a program's categories always go left
                waiting += 2 * at + 1 - first, 2 * at + first
            elif len(node.values) != leaf_width:
                raise NotCompilable(f"a leaf has {len(node.values)} values, not {leaf_width}")
            if node.categories is not None:
                categories[at] = np.array(node.categories, np.float64)
            split_features.append(node.feature)
            thresholds.append(node.threshold)
            leaves.extend(node.values)
            children.extend((-1, -1))
        if waiting:
            raise NotCompilable("a tree ends before its last leaf")
        sizes.append(len(thresholds) - root)
    if not sizes:
        raise NotCompilable("there are no trees")
    feature = np.array(split_features, np.int64)
    values = np.zeros((len(feature), leaf_width))
    values[feature < 0] = np.frombuffer(leaves).reshape(-1, leaf_width)
    left, right = np.array(children, np.int64).reshape(-1, 2).T
    return Trees(
        sizes=np.array(sizes),
        outputs=np.zeros(len(sizes), np.int64),
        feature=feature,
        threshold=np.array(thresholds),
        left=left,
        right=right,
        missing_left=np.zeros(len(feature), bool),
        values=values,
        categories=categories,
    )


def forest(columns: Columns, members: Iterable[Iterable[Node]], classes: int = 0) -> Head:
    """The mean of the trees. A classifier's leaves hold counts."""
    trees = _join(members, len(columns), classes or 1)
    if not classes:
        return Head(columns, np.zeros(1), trees, divisor=len(trees.sizes))
    totals = trees.values.cumsum(axis=1)[:, -1:]  # in the JVM's order, so that ties fall the same way
    trees = trees._replace(values=trees.values / np.where(totals == 0, 1, totals))
    return Head(columns, np.zeros(classes), trees, Link.SHARES, indexes(classes), len(trees.sizes))


def boosted(
    columns: Columns, members: Iterable[Iterable[Node]], weights: Sequence[float], classify: bool
) -> Head:
    trees = _join(members, len(columns), 1)
    if len(weights) != len(trees.sizes):
        raise NotCompilable(f"{len(trees.sizes)} trees have {len(weights)} weights")
    scale = np.repeat(np.array(weights, np.float64), trees.sizes) * (2 if classify else 1)  # p = sigmoid(2 m)
    trees = trees._replace(values=trees.values * scale[:, None])
    if classify:
        return Head(columns, np.zeros(1), trees, Link.LOGISTIC, indexes(2))
    return Head(columns, np.zeros(1), trees)
