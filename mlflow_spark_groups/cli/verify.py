"""The ``verify`` command, which unpickles nothing."""

from dataclasses import asdict

import click

import mlflow_spark_groups as sg
from mlflow_spark_groups.cli.options import json_option
from mlflow_spark_groups.cli.output import show


@click.command()
@click.argument("model")
@json_option
def verify(model: str, as_json: bool) -> None:
    """Check each file of a pack against its checksums. Exits with 1 if any is damaged.

    \b
    Example:
      mlflow-spark-groups verify models:/sales/1
    """
    found = sg.verify(model)
    lines = [f"{name}: {reason}" for name, reason in found.damaged.items()]
    lines += [f"{name}: not part of the pack, and safe to delete" for name in found.strays]
    damaged = f"{len(found.damaged):,} of {found.files:,} files are damaged. Restore them from a copy."
    lines.append(f"All {found.files:,} files are whole." if found.ok else damaged)
    show({"ok": found.ok, **asdict(found)}, lines, as_json)
    if not found.ok:
        raise click.exceptions.Exit(1)
