"""Run the benchmark: ``python -m benchmarks [--quick] [--out FOLDER] [section ...]``."""

import argparse
import importlib
import json
import logging
import multiprocessing
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import harness, tables

SECTIONS = ("training", "scoring", "native", "scale", "storage", "breadth", "mleap", "networks")


def run_section(section, quick):
    """Print and give a section's rows, and its points for the plot."""
    warnings.simplefilter("ignore")
    import mlflow

    warnings.showwarning = lambda *_: None  # MLflow shows some whatever the filters say
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="benchmarks-") as folder:
        bench, rows = harness.Bench(folder, quick), []
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("benchmarks", f"{folder}/artifacts"))
        try:
            for row in importlib.import_module(f"benchmarks.{section}").run(bench):
                rows.append(replace(row, target=None) if quick else row)  # targets are for the full sizes
                print(tables.line(rows[-1]), flush=True)
        finally:
            bench.restart()
    return rows, bench.curve


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny inputs: shows that it runs, not how fast")
    parser.add_argument("--out", type=Path, help="a folder for results.md, results.json and the plot")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    os.environ.update(harness.LOOPBACK | harness.QUIET)
    os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)  # workers and servers import the peers' code
    print(tables.machine(), tables.HEADER, sep="\n\n", flush=True)
    results, curve = {}, {}
    for section in arguments.sections or SECTIONS:
        # In a process of its own, or its peak memory would include what earlier sections held.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            results[section], points = process.submit(run_section, section, arguments.quick).result()
        curve |= points
    if out := arguments.out:
        out.mkdir(parents=True, exist_ok=True)
        (out / "results.md").write_text(tables.markdown(results))
        (out / "results.json").write_text(json.dumps(results, default=asdict))
        if curve:
            tables.plot(curve, out / "scale.png")


if __name__ == "__main__":
    main()
