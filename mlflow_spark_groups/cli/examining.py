"""``inspect`` and ``verify``. Neither unpickles anything."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from mlflow_spark_groups.cli.options import json_option, show

if TYPE_CHECKING:
    from mlflow.models.model import ModelInfo

SHOWN = 5
MOST_CAUSES = 100


@click.command()
@click.argument("model")
@click.option("--groups", "groups_file", metavar="FILE", help="Write every group to a .csv or .parquet file.")
@json_option
def inspect(model: str, groups_file: str | None, as_json: bool) -> None:
    """Show a pack's metrics and failures, and what compiled.

    \b
    Examples:
      mlflow-spark-groups inspect models:/sales/1
      mlflow-spark-groups inspect ./model --json --groups groups.csv
    """
    from mlflow_spark_groups.api.model import pack_of
    from mlflow_spark_groups.cli.files import write_table
    from mlflow_spark_groups.report.listing import every_row

    pack = pack_of(model)
    summary = _summary(pack)
    if groups_file:
        write_table(every_row(pack.groups(), summary["group_by"]), groups_file)
    show(summary, _lines(summary), as_json)


@click.command()
@click.argument("model")
@json_option
def verify(model: str, as_json: bool) -> None:
    """Check each file of a pack against its checksums. Exits with 1 if any is damaged.

    \b
    Example:
      mlflow-spark-groups verify models:/sales/1
    """
    from mlflow_spark_groups.api import verification

    found = verification.verify(model)
    lines = [f"{name}: {reason}" for name, reason in found.damaged.items()]
    lines += [f"{name}: not part of the pack, and safe to delete" for name in found.strays]
    damaged = f"{len(found.damaged):,} of {found.files:,} files are damaged. Restore them from a copy."
    lines.append(f"All {found.files:,} files are whole." if found.ok else damaged)
    show({"ok": found.ok, **asdict(found)}, lines, as_json)
    if not found.ok:
        raise click.exceptions.Exit(1)


def show_logged(info: ModelInfo, as_json: bool) -> None:
    """Say what a command has just logged."""
    from mlflow_spark_groups.api.model import pack_of

    summary, version = _summary(pack_of(info)), info.registered_model_version
    logged = {
        "model_uri": info.model_uri,
        "run_id": info.run_id,
        "registered_version": version and int(version),
    }
    last = f"Logged as {info.model_uri}" + (f" and registered as version {version}" if version else "")
    show(logged | summary, [*_lines(summary), last], as_json)


def _summary(pack: Any) -> dict[str, Any]:
    import numpy as np

    from mlflow_spark_groups.report.groups import METRIC, Groups, floats

    spec, manifest = pack.spec, pack.manifest
    groups = Groups(pack.groups(), [key.name for key in spec.keys])
    metrics = {}
    for name in groups.metrics:
        values = floats(groups.table[METRIC + name])[groups.is_group]
        if (values := values[np.isfinite(values)]).size:
            metrics[name] = {"min": values.min(), "median": np.median(values), "max": values.max()}
    failures = [
        {"groups": len(members), "error": message, "examples": groups.labels(members[:3])}
        for message, members in groups.causes(MOST_CAUSES)
    ]
    return {
        "group_by": groups.keys,
        "key_types": [key.type for key in spec.keys],
        "features": [feature.name for feature in spec.features],
        "facts": manifest.facts,
        "groups": {name: int((flags & groups.is_group).sum()) for name, flags in groups.status.items()},
        "fallbacks": int((groups.status["ok"] & ~groups.is_group).sum()),
        "models": manifest.counts["entries"],
        "compiled": manifest.counts["compiled"],
        "not_compiled": groups.tally("not_compiled", groups.status["ok"]),
        "metrics": metrics,
        "failures": failures,
        "bytes": sum(file.size for file in (*manifest.files, *manifest.shards)),
    }


def _lines(summary: dict[str, Any]) -> list[str]:
    keys = zip(summary["group_by"], summary["key_types"], strict=True)
    rows = [*(summary["facts"] | {"group_by": ", ".join(f"{name} ({kind})" for name, kind in keys)}).items()]
    rows.append(("groups", ", ".join(f"{count:,} {status}" for status, count in summary["groups"].items())))
    if summary["fallbacks"]:
        rows.append(("fallbacks", f"{summary['fallbacks']:,}"))
    for name, figures in summary["metrics"].items():
        rows.append((name, "median {median:.4g}, from {min:.4g} to {max:.4g}".format(**figures)))
    rows.append(("compiled", f"{summary['compiled']:,} of {summary['models']:,} models"))
    rows += _some("not compiled", [f"{count:,}: {why}" for why, count in summary["not_compiled"].items()])
    rows += _some(
        "failed",
        [f"{own['groups']:,}, such as {own['examples'][0]}: {own['error']}" for own in summary["failures"]],
    )
    rows.append(("size", f"{summary['bytes']:,} bytes"))
    return [f"{label:<13} {text}" for label, text in rows]


def _some(label: str, texts: list[str]) -> list[tuple[str, str]]:
    more = [f"and {len(texts) - SHOWN:,} other kinds"] if len(texts) > SHOWN else []
    return [(label, text) for text in texts[:SHOWN] + more]
