"""Private names of Spark ML and of MLeap's jars, reached through py4j."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from mlflow_spark_groups.errors import InputError, MissingExtraError

# The Spark line -> the MLeap release that was built for it.
_MLEAP_FOR_SPARK = {"4.0": "mleap-spark_2.13:0.24.2", "4.1": "mleap-spark_2.13:0.25.2"}


def is_classic(thing: Any) -> bool:
    """Whether a session, frame or model has its JVM in reach, which it has not over Spark Connect."""
    if hasattr(thing, "_java_obj"):
        return hasattr(thing._java_obj, "_gateway_client")
    return not type(thing).__module__.startswith("pyspark.sql.connect")


def _singleton(name: str) -> Any:
    from pyspark import SparkContext

    return getattr(getattr(SparkContext._jvm, f"{name}$"), "MODULE$")


def tree_nodes(model: Any) -> list[list[dict[str, Any]]]:
    """Each tree's nodes in pre-order, as Spark saves them. Walking them would cost several calls a node."""
    from pyspark import SparkContext

    jvm: Any = SparkContext._jvm
    jackson = jvm.com.fasterxml.jackson
    mapper = jackson.databind.ObjectMapper()
    visibility = jackson.annotation.JsonAutoDetect.Visibility
    mapper.setVisibility(jackson.annotation.PropertyAccessor.FIELD, visibility.ANY)
    # A leaf's getter throws.
    mapper.setVisibility(jackson.annotation.PropertyAccessor.GETTER, visibility.NONE)
    mapper.registerModule(_singleton("com.fasterxml.jackson.module.scala.DefaultScalaModule"))
    build = _singleton("org.apache.spark.ml.tree.DecisionTreeModelReadWrite$NodeData").build
    trees = model._java_obj.trees() if hasattr(type(model), "trees") else [model._java_obj]
    return [json.loads(mapper.writeValueAsString(build(tree.rootNode(), 0)))[0] for tree in trees]


def category_maps(indexer: Any) -> dict[int, dict[float, int]]:
    maps = indexer._java_obj.javaCategoryMaps()
    return {feature: dict(maps[feature]) for feature in maps}


def serialize_with_mleap(model: Any, transformed: Any, path: Path, reason: str) -> None:
    """What ``mleap.pyspark`` does, without the methods that importing it adds to Spark's classes."""
    from py4j.java_gateway import JavaPackage
    from py4j.protocol import Py4JJavaError

    spark = transformed.sparkSession
    serializer = spark._jvm.ml.combust.mleap.spark.SimpleSparkSerializer
    if isinstance(serializer, JavaPackage):
        raise MissingExtraError(
            f"This model needs MLeap's own serializer, because {reason}. {_jar_advice(spark.version)}"
        )
    try:
        serializer().serializeToBundle(model._to_java(), f"jar:{path.as_uri()}", transformed._jdf)
    except (Py4JJavaError, AttributeError) as error:  # a stage written in Python has no _to_java
        raise InputError(
            f"Cannot write a bundle: {reason}, and MLeap's own serializer fails too "
            f"({getattr(error, 'java_exception', error)}). Replace that stage, or apply it before the model."
        ) from error


def _jar_advice(spark_version: str) -> str:
    line = ".".join(spark_version.split(".")[:2])
    nearest = "mleap-spark_2.12:0.23.4" if line.startswith("3.") else _MLEAP_FOR_SPARK["4.1"]
    caveat = (
        "" if line in _MLEAP_FOR_SPARK else f" MLeap has no release for Spark {line}; that is the nearest."
    )
    coordinates = f"ml.combust.mleap:{_MLEAP_FOR_SPARK.get(line, nearest)}"
    return f"Its jars are missing: start Spark with spark.jars.packages={coordinates}.{caveat}"


def transform_with_mleap(path: Path, df: Any) -> Any:
    """A Spark DataFrame scored by MLeap's own runtime."""
    spark = df.sparkSession
    dsl = spark._jvm.ml.combust.mleap.runtime.javadsl
    bundle = dsl.BundleBuilder().load(
        spark._jvm.java.io.File(str(path)), dsl.ContextBuilder().createMleapContext()
    )
    wrapped = _singleton("ml.combust.mleap.spark.SparkSupport").MleapSparkTransformerOps(bundle.root())
    return type(df)(wrapped.sparkTransform(df._jdf), spark)
