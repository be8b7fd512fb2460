"""What commands print: JSON for a program, or lines for a person."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from mlflow.models.model import ModelInfo

    from mlflow_spark_groups.pack.reader import Pack

SHOWN = 5  # causes of each kind, for a person
MOST_CAUSES = 100


def show(result: dict[str, Any], lines: list[str], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(result, indent=2, default=str, allow_nan=False))
    else:
        for line in lines:  # escaped, because a key may hold terminal control codes
            click.echo("".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line))


def show_logged(info: ModelInfo, as_json: bool) -> None:
    """Say what a command has just logged."""
    from mlflow_spark_groups.api.model import pack_of

    (summary, lines), version = describe(pack_of(info)), info.registered_model_version
    logged = {
        "model_uri": info.model_uri,
        "run_id": info.run_id,
        "registered_version": version and int(version),
    }
    last = f"Logged as {info.model_uri}" + (f" and registered as version {version}" if version else "")
    show(logged | summary, [*lines, last], as_json)


def describe(pack: Pack) -> tuple[dict[str, Any], list[str]]:
    """A pack's summary, as data and as lines."""
    from mlflow_spark_groups.report.summary import Groups

    spec, manifest = pack.spec, pack.manifest
    groups = Groups(pack.groups(), [key.name for key in spec.keys])
    summary = {
        "group_by": groups.keys,
        "key_types": [key.type for key in spec.keys],
        "features": [feature.name for feature in spec.features],
        "facts": manifest.facts,
        "models": manifest.counts["entries"],
        "compiled": manifest.counts["compiled"],
        "bytes": sum(file.size for file in (*manifest.files, *manifest.shards)),
        **groups.summary(groups.metrics, MOST_CAUSES),
    }
    keys = ", ".join(f"{key.name} ({key.type})" for key in spec.keys)
    rows = list((manifest.facts | {"group_by": keys}).items())
    rows.append(("groups", ", ".join(f"{count:,} {status}" for status, count in summary["groups"].items())))
    if summary["fallbacks"]:
        rows.append(("fallbacks", f"{summary['fallbacks']:,}"))
    for name, figures in summary["metrics"].items():
        rows.append((name, "median {median:.4g}, from {min:.4g} to {max:.4g}".format(**figures)))
    rows.append(("compiled", f"{summary['compiled']:,} of {summary['models']:,} models"))
    causes = {
        "not compiled": [f"{count:,}: {why}" for why, count in summary["not_compiled"].items()],
        "failed": ["{groups:,}, such as {examples[0]}: {error}".format(**c) for c in summary["failures"]],
    }
    for label, texts in causes.items():
        more = [f"and {len(texts) - SHOWN:,} other kinds"] if len(texts) > SHOWN else []
        rows += [(label, text) for text in texts[:SHOWN] + more]
    rows.append(("size", f"{summary['bytes']:,} bytes"))
    return summary, [f"{label:<13} {text}" for label, text in rows]
