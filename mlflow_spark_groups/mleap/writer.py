"""Programs as MLeap's JSON bundles."""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from mlflow_spark_groups.compiled.program import Head, Link, NotCompilable, Op, Trees
from mlflow_spark_groups.mleap.archive import attribute, check_size, zipped
from mlflow_spark_groups.mleap.bundle import Bundle
from mlflow_spark_groups.mleap.input_rules import refusals_of
from mlflow_spark_groups.mleap.portable_trees import portable
from mlflow_spark_groups.mleap.stage_compiler import indexes
from mlflow_spark_groups.mleap.step_writer import ColumnWriter, Nodes

FORMAT_VERSION = "0.25.2"


class _Ports(NamedTuple):
    inputs: dict[str, str]
    outputs: dict[str, str]


def write(bundle: Bundle) -> bytes:
    """The zip's bytes. Raises ``NotCompilable`` for what MLeap cannot express."""
    program = bundle.program
    if program.head.link > Link.VOTE:
        raise NotCompilable("it is neither a regressor nor a classifier")
    if any(step.op == Op.DENSE for step in program.steps):
        raise NotCompilable("it is a network, and MLeap has no regressor of that kind")
    if isinstance(program.head.terms, Trees):
        program = portable(program)
    head, nodes = program.head, Nodes(bundle.columns)
    if not head.classes and len(head.base) > 1:
        raise NotCompilable(f"it predicts {len(head.base)} values a row, and MLeap's regressors predict one")
    if not head.classes and head.link not in (Link.IDENTITY, Link.EXP):
        raise NotCompilable("it predicts a probability, which in MLeap only a classifier does")
    if head.link == Link.ONE_VS_REST:
        raise NotCompilable("its probabilities are one-vs-rest, and MLeap's are a softmax")
    prediction = nodes.column("prediction")
    outputs = {"prediction": nodes.column("log_prediction") if head.link == Link.EXP else prediction}
    if bundle.has_probabilities:
        outputs["probability"] = nodes.column("probability")
    ports = _Ports({"features": ColumnWriter(program, bundle.columns, nodes).vector(head.sources)}, outputs)
    if isinstance(head.terms, Trees):
        _write_trees(nodes, head, head.terms, ports)
    else:
        _write_linear(nodes, head, head.terms / head.divisor, head.base / head.divisor, ports)
    if head.link == Link.EXP:
        nodes.add("math_unary", {"input": outputs["prediction"]}, {"output": prediction}, operation="exp")
    if head.classes != indexes(len(head.classes)):
        labels = [str(label) for label in head.classes]
        nodes.add(
            "reverse_string_indexer", {"input": prediction}, {"output": nodes.column("label")}, labels=labels
        )
    nodes.model("root", "pipeline", nodes=nodes.names)
    nodes.shape("root", "pipeline", {}, {})
    info: dict[str, Any] = {
        "uid": str(uuid.uuid4()),
        "name": "pipeline",
        "format": "json",
        "version": FORMAT_VERSION,
        "timestamp": datetime.now(UTC).replace(tzinfo=None).isoformat(),
        "meta": {"refusals": attribute(json.dumps(refusals_of(program, bundle.columns)))},
    }
    if head.classes:  # MLeap predicts an index, and names it only as text
        info["meta"]["classes"] = attribute(json.dumps(head.classes))
    files = {"bundle.json": json.dumps(info), **nodes.files}
    check_size(sum(map(len, files.values())), len(files))
    return zipped(files)


def _sigmoid(score: float) -> float:
    return 0.5 + math.tanh(score / 2) / 2


def _write_linear(nodes: Nodes, head: Head, weights: np.ndarray, base: np.ndarray, ports: _Ports) -> None:
    if not head.classes:
        nodes.add("linear_regression", *ports, coefficients=weights[0], intercept=float(base[0]))
        return
    if head.link == Link.SHARES:
        raise NotCompilable("its probabilities are linear in its features")
    # MLeap ignores this attribute. It keeps our reader from inventing probabilities.
    common = {"num_classes": len(head.classes), **({"output": "labels"} if head.link == Link.VOTE else {})}
    if len(base) > 2:
        nodes.add("logistic_regression", *ports, **common, coefficient_matrix=weights, intercept_vector=base)
        return
    if len(base) == 2:
        weights, base = np.diff(weights, axis=0), np.diff(base)
    binary = {"coefficients": weights[0], "intercept": float(base[0]), "threshold": _sigmoid(head.cutoff)}
    nodes.add("logistic_regression", *ports, **common, **binary)


def _write_trees(nodes: Nodes, head: Head, trees: Trees, ports: _Ports) -> None:
    scores = len(head.base)
    leaf_width = trees.values.shape[1]
    features = len(head.sources)
    is_mean = not head.base.any() and head.divisor == len(trees.sizes) and leaf_width == scores
    if head.link == Link.VOTE or ((head.link == Link.SHARES or leaf_width > 1) and not is_mean):
        raise NotCompilable("its trees combine in a way that MLeap's forests and boosted trees do not")
    texts = _tree_texts(trees, as_counts=head.link == Link.SHARES)

    def boosted(op: str, score: int, scale: float, outputs: dict[str, str], **extra: Any) -> None:
        members = [text for text, output in zip(texts, trees.outputs, strict=True) if output == score]
        if head.base[score] or not members:  # MLeap's boosted trees have no intercept
            members.insert(0, _leaf([float(head.base[score])]))
        weights = [scale / head.divisor] * len(members)
        folder = nodes.add(op, ports.inputs, outputs, **_ensemble(features, weights), **extra)
        _write_members(nodes, folder, "decision_tree_regression", members, num_features=features)

    if head.link == Link.LOGISTIC:
        share = _sigmoid(head.cutoff)
        extra: dict[str, Any] = {"thresholds": [1 - share, share]} if head.cutoff else {}
        boosted("gbt_classifier", 0, 0.5, ports.outputs, num_classes=2, **extra)  # p = sigmoid(2 m)
    elif head.link == Link.SOFTMAX:
        if scores < 3 or leaf_width > 1:
            raise NotCompilable("its trees feed a softmax that MLeap's logistic regression cannot give")
        margins = [nodes.column(f"margin_{score}") for score in range(scores)]
        for score, name in enumerate(margins):
            boosted("gbt_regression", score, 1.0, {"prediction": name})
        softmax = _Ports({"features": nodes.assemble([(name, 0) for name in margins])}, ports.outputs)
        _write_linear(nodes, head, np.eye(scores), np.zeros(scores), softmax)
    elif is_mean:
        task, extra = ("classifier", {"num_classes": scores}) if head.classes else ("regression", {})
        if len(texts) == 1:
            folder = nodes.add(f"decision_tree_{task}", *ports, num_features=features, **extra)
            nodes.files[f"{folder}/tree.json"] = texts[0]
        else:
            folder = nodes.add(
                f"random_forest_{task}", *ports, **_ensemble(features, [1.0] * len(texts)), **extra
            )
            _write_members(nodes, folder, f"decision_tree_{task}", texts, num_features=features, **extra)
    else:
        boosted("gbt_regression", 0, 1.0, ports.outputs)


def _ensemble(features: int, weights: list[float]) -> dict[str, Any]:
    return {
        "num_features": features,
        "trees": [f"tree{i}" for i in range(len(weights))],
        "tree_weights": weights,
    }


def _write_members(nodes: Nodes, folder: str, op: str, texts: Sequence[str], **attributes: Any) -> None:
    for i, text in enumerate(texts):
        nodes.model(f"{folder}/tree{i}", op, **attributes)
        nodes.files[f"{folder}/tree{i}/tree.json"] = text


def _tree_texts(trees: Trees, as_counts: bool) -> list[str]:
    """A line per node, in pre-order."""
    if not np.isfinite(trees.values[trees.feature < 0]).all():
        raise NotCompilable("a tree has a leaf that is not finite")
    feature, threshold, left, right, values = (
        array.tolist() for array in (trees.feature, trees.threshold, trees.left, trees.right, trees.values)
    )
    texts = []
    for root in (np.cumsum(trees.sizes) - trees.sizes).tolist():
        lines, waiting = [], [root]
        while waiting:
            at = waiting.pop()
            if feature[at] < 0:
                lines.append(_leaf(_counts(values[at]) if as_counts else values[at]))
            else:
                lines.append(_split(feature[at], threshold[at], trees.categories.get(at)))
                waiting += root + right[at], root + left[at]
        texts.append("".join(lines))
    return texts


def _leaf(values: list[float]) -> str:
    return f'{{"type":"leaf","values":{values}}}\n'


def _split(feature: int, threshold: float, members: np.ndarray | None) -> str:
    if members is None:
        number = repr(threshold).replace("inf", "1e999")  # JSON has no infinity, but this overflows to it
        split = f'{{"type":"continuous","featureIndex":{feature},"threshold":{number}}}'
    else:
        count = int(min(members.max(initial=0) + 2, 2**31 - 1))
        fields = {"featureIndex": feature, "numCategories": count, "isLeft": True}
        split = json.dumps({"type": "categorical", **fields, "categories": members.astype(float).tolist()})
    return f'{{"type":"internal","split":{split}}}\n'


def _counts(shares: list[float]) -> list[float]:
    """MLeap divides a leaf by its sum. Where that would move a share, and so break a tie, write counts."""
    if np.cumsum(shares)[-1] == 1:
        return shares
    total = math.lcm(*(Fraction(share).limit_denominator(10**7).denominator for share in shares))
    counts = [float(round(share * total)) for share in shares] if total < 2**53 else shares
    return counts if [count / total for count in counts] == shares else shares
