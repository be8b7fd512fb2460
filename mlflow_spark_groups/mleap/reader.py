"""MLeap's JSON bundles as programs."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from mlflow_spark_groups.compiled.program import NotCompilable
from mlflow_spark_groups.mleap import stage_compiler
from mlflow_spark_groups.mleap.archive import Archive, Attributes
from mlflow_spark_groups.mleap.bundle import Bundle
from mlflow_spark_groups.mleap.input_rules import with_refusals
from mlflow_spark_groups.mleap.ops import OPS, Source

DEEPEST = 32  # pipelines within pipelines


def read(open_archive: Callable[[], Archive]) -> Bundle:
    """Raises ``NotCompilable`` with the reason."""
    try:
        return _read(open_archive())
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise NotCompilable(f"the zip is damaged ({error})") from error
    except RecursionError as error:
        raise NotCompilable("its JSON is nested too deeply") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise NotCompilable(f"it is damaged ({type(error).__name__}: {error!s:.200})") from error


def read_zip(data: bytes) -> Bundle:
    return read(partial(Archive.unzip, data))


def _read(archive: Archive) -> Bundle:
    info = archive.json("bundle.json")
    if info["format"] != "json":
        raise NotCompilable(f"it is in the {info['format']} format, and only JSON bundles can be read")
    bundle = stage_compiler.link(list(_stages(archive, "root", 0)))
    meta = Attributes({"attributes": info.get("meta")})
    if refusals := meta.text("refusals"):
        bundle = with_refusals(bundle, archive.parse("bundle.json", refusals.encode()))
    if classes := meta.text("classes"):
        head = stage_compiler.relabel(bundle.program.head, archive.parse("bundle.json", classes.encode()))
        return Bundle(replace(bundle.program, head=head), bundle.columns)
    return bundle


def _stages(archive: Archive, folder: str, depth: int) -> Iterator[stage_compiler.Stage]:
    model = archive.json(f"{folder}/model.json")
    node = archive.json(f"{folder}/node.json")
    op, attributes = model["op"], Attributes(model)
    if op == "pipeline":
        if depth == DEEPEST:
            raise NotCompilable(f"its pipelines are nested more than {DEEPEST} deep")
        for name in attributes.texts("nodes"):
            yield from _stages(archive, f"{folder}/{name}.node", depth + 1)
    elif op in OPS:
        inputs, outputs = (
            {socket["port"]: str(socket["name"]) for socket in node["shape"][side]}
            for side in ("inputs", "outputs")
        )
        yield from OPS[op](Source(op, f"{op} {node['name']!r}", attributes, inputs, outputs, archive, folder))
    else:
        raise NotCompilable(
            f"the step {node['name']!r:.80} has the op {op!r:.80}, which needs MLeap's JVM runtime"
        )
