"""The file of raw results: for each section, every sample and the machine that took it."""

import datetime
import json
import platform
import re
import subprocess
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.harness import CORES, Row

PUBLISHED = Path(__file__).parent.parent / "docs" / "benchmarks.json"
_LIBRARIES = re.compile(
    r"mlflow|pyspark|scikit-learn|pandas|numpy|pyarrow|numba|lightgbm|xgboost(-cpu)?|torch|statsforecast"
)


def machine():
    facts = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    versions = {
        each.name: each.version for each in metadata.distributions() if _LIBRARIES.fullmatch(each.name)
    }
    return {
        "cores": CORES,
        "processor": named[1] if named else platform.machine(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "versions": {"Python": platform.python_version()} | dict(sorted(versions.items())),
    }


def _commit():
    command = ["git", "-C", PUBLISHED.parent, "rev-parse", "--short", "HEAD"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):  # not a clone
        return None


def read(path):
    sections = json.loads(path.read_text()) if path.exists() else {}
    return {name: kept | {"rows": [Row(**row) for row in kept["rows"]]} for name, kept in sections.items()}


def keep(path, section, rows, seconds):
    """Replace one section's results, and leave the others."""
    taken = {"date": datetime.date.today().isoformat(), "commit": _commit(), "seconds": round(seconds)}
    sections = read(path) | {section: taken | {"machine": machine(), "rows": rows}}
    path.write_text(json.dumps(sections, default=asdict, indent=1) + "\n")
