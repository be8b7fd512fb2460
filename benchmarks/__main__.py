"""Run the benchmark, and keep its results in docs/benchmarks.json."""

import argparse
import importlib
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from benchmarks import harness, results, tables


def run_section(bench, name):
    """Print a section's rows as they come, and give them."""

    def rows():
        yield from importlib.import_module(f"benchmarks.{name}").run(bench)

    print(f"\n## {tables.SECTIONS[name]}\n\n{tables.HEADER}", flush=True)
    found = []
    for row in harness.attempt(name, rows):
        found.append(row)
        print(tables.line(row, judged=not bench.quick), flush=True)
    return found


def main():
    sections = [name for name in tables.SECTIONS if find_spec(f"benchmarks.{name}")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; all by default")
    parser.add_argument("--quick", action="store_true", help="check predictions on tiny inputs; keep nothing")
    parser.add_argument("--page", action="store_true", help="only rewrite the tables of docs/benchmarks.md")
    parser.add_argument("--results", type=Path, default=results.PUBLISHED, help="another file of results")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"there is no section {unknown.pop()!r}")
    if arguments.page:
        if not arguments.results.exists():
            parser.error(f"there is no {arguments.results}. Run the benchmark first")
        return tables.rewrite(tables.PAGE, results.read(arguments.results))

    os.environ.update(harness.LOOPBACK | harness.QUIET)
    os.environ[harness.COMPILE] = "always"  # or a small warm-up would leave that to the timed job
    os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)  # workers and servers import the peers' code
    print(tables.machine(results.machine()))
    failed = []
    with harness.opened(arguments.quick) as bench:
        for name in arguments.sections or sections:
            start = time.perf_counter()
            rows = run_section(bench, name)
            bench.clear()
            print(f"\nThis section took {(seconds := time.perf_counter() - start):.0f} s.")
            failed += [row for row in rows if row.error]
            if rows and not arguments.quick:
                results.keep(arguments.results, name, rows, seconds)
    if failed:
        sys.exit("These raised an error:" + "".join(f"\n  {row.job}: {row.error}" for row in failed))


if __name__ == "__main__":
    main()
