"""MLeap's own JVM runtime, as an oracle for the bundles that we write.

Maven fetches its jars into ``.cache/``. ``MLEAP_JARS`` names a folder of jars to use instead, such as a
build of MLeap's source. Scala and Spark's linear algebra come from PySpark 4.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

VERSION = "0.25.2"
CACHE = Path(__file__).parents[2] / ".cache" / f"mleap-{VERSION}"
# Maven's words for a fresh miss, and for one that it remembers.
ABSENT = re.compile(r"Could not find artifact ml\.combust\.mleap|ml\.combust\.mleap\S+ was not found in")
POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>local</groupId><artifactId>oracle</artifactId><version>1</version>
<dependencies><dependency>
<groupId>ml.combust.mleap</groupId><artifactId>mleap-spark_2.13</artifactId><version>{VERSION}</version>
<exclusions><exclusion><groupId>org.apache.spark</groupId><artifactId>*</artifactId></exclusion></exclusions>
</dependency></dependencies></project>"""


class Unavailable(Exception):
    """The runtime cannot be had here. The message says why."""


class NoMaven(Unavailable):
    """Maven is not installed."""


@cache
def jars():
    import pyspark

    if pyspark.__version__.startswith("3."):
        raise Unavailable(f"MLeap {VERSION} needs the Scala 2.13 of PySpark 4")
    folder = Path(os.environ.get("MLEAP_JARS") or _fetch())
    if not (found := sorted(folder.glob("*.jar"))):
        raise Unavailable(f"{folder} holds no jars")
    return found


def _fetch():
    if not CACHE.exists():
        if not shutil.which("mvn"):
            raise NoMaven("Maven (mvn) is not installed, so MLeap's jars cannot be fetched")
        CACHE.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE.parent) as work:
            Path(work, "pom.xml").write_text(POM)
            goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=jars"]
            done = subprocess.run(["mvn", "-B", "-q", *goal], cwd=work, capture_output=True, text=True)
            if ABSENT.search(done.stdout):
                raise Unavailable(
                    f"Maven's repository has no MLeap {VERSION}; set MLEAP_JARS to a build of it"
                )
            if done.returncode:
                raise RuntimeError(f"Maven failed:\n{done.stdout}{done.stderr}")
            Path(work, "jars").rename(CACHE)
    return CACHE


def jars_or_skip():
    import pytest

    try:
        return jars()
    except Unavailable as error:
        if isinstance(error, NoMaven) and os.environ.get("CI") == "true":
            pytest.fail(str(error))
        pytest.skip(str(error))


class Runtime:
    """A JVM of its own, which ends with the ``with`` block."""

    def __init__(self, *options):
        import pyspark
        from py4j.java_gateway import JavaGateway

        provided = Path(pyspark.__file__).with_name("jars")
        self._gateway = JavaGateway.launch_gateway(
            jarpath=str(next(provided.glob("py4j-*.jar"))),
            classpath=os.pathsep.join(map(str, [provided / "*", *jars()])),
            javaopts=list(options),
            die_on_exit=True,
            enable_auth=True,
        )
        self._java = self._gateway.jvm.java
        self._mleap = self._gateway.jvm.ml.combust.mleap
        self._context = self._mleap.runtime.javadsl.ContextBuilder().createMleapContext()
        self._utf8 = self._java.nio.charset.Charset.forName("UTF-8")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._gateway.shutdown()
        self._gateway.java_process.terminate()
        self._gateway.java_process.wait()

    def load(self, path):
        return (
            self._mleap.runtime.javadsl.BundleBuilder()
            .load(self._java.io.File(str(path)), self._context)
            .root()
        )

    def frame(self, rows):
        fields, columns = zip(*(_field(name, column) for name, column in rows.items()), strict=True)
        text = json.dumps({"schema": {"fields": fields}, "rows": list(zip(*columns, strict=True))})
        return self._mleap.json.DefaultFrameReader().fromBytes(text.encode(), self._utf8).get()

    def to_pandas(self, frame, names):
        chosen = self._java.util.ArrayList()
        for name in names:
            chosen.add(name)
        frame = self._mleap.runtime.javadsl.LeapFrameSupport().select(frame, chosen)
        rows = json.loads(self._mleap.json.DefaultFrameWriter(frame).toBytes(self._utf8).get())["rows"]
        return pd.DataFrame([list(map(_cell, row)) for row in rows], columns=names)

    def score(self, path, rows, *names):
        return self.to_pandas(self.load(path).transform(self.frame(rows)).get(), list(names))


def _field(name, column):
    """MLeap reads a null in a double that is not nullable as NaN."""
    if column.dtype.kind in "fib":
        base = {"f": "double", "i": "long", "b": "boolean"}[column.dtype.kind]
        kind = {"type": "basic", "base": base, "isNullable": False}
    elif isinstance(first := column.iloc[0], list | np.ndarray):
        kind = {"type": "tensor", "base": "double", "dimensions": [len(first)]}
        return {"name": name, "type": kind}, [{"values": list(v), "dimensions": [len(v)]} for v in column]
    else:
        kind = "string"
    return {"name": name, "type": kind}, [None if pd.isna(value) else value for value in column.tolist()]


def _cell(value):
    if not isinstance(value, dict):
        return np.nan if value is None else value
    if "indices" not in value:
        return np.array(value["values"], float)
    dense = np.zeros(value["dimensions"][0])
    dense[[index for (index,) in value["indices"]]] = value["values"]
    return dense
