"""Run the benchmark: ``python -m benchmarks [--quick] [--out FOLDER] [section ...]``."""

import argparse
import gc
import importlib
import json
import logging
import os
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path

from benchmarks import harness, tables

SECTIONS = ("training", "scoring", "native", "scale", "storage", "breadth", "mleap", "networks")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny inputs: shows that it runs, not how fast")
    parser.add_argument("--out", type=Path, help="a folder for results.md, results.json and the plot")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    os.environ.update(harness.LOOPBACK | harness.QUIET)
    warnings.simplefilter("ignore")
    import mlflow

    warnings.showwarning = lambda *_: None  # MLflow shows some whatever the filters say
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    results = {}
    with tempfile.TemporaryDirectory(prefix="benchmarks-") as folder:
        bench = harness.Bench(folder, arguments.quick)
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        experiment = mlflow.create_experiment("benchmarks", f"{folder}/artifacts")
        print(tables.machine(), tables.HEADER, sep="\n\n", flush=True)
        try:
            for section in arguments.sections or SECTIONS:
                mlflow.set_experiment(experiment_id=experiment)
                for row in importlib.import_module(f"benchmarks.{section}").run(bench):
                    row.target = None if bench.quick else row.target  # targets are for the full sizes
                    print(tables.line(row), flush=True)
                    results.setdefault(section, []).append(row)
                bench.restart()
                gc.collect()
        finally:
            bench.restart()
    if out := arguments.out:
        out.mkdir(parents=True, exist_ok=True)
        (out / "results.md").write_text(tables.markdown(results))
        (out / "results.json").write_text(
            json.dumps({s: list(map(asdict, rows)) for s, rows in results.items()})
        )
        if bench.curve:
            tables.plot(bench.curve, out / "scale.png")


if __name__ == "__main__":
    main()
