"""The most memory that this process is allowed, which may be far less than its machine has."""

import resource
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from mlflow_spark_groups.internals import databricks, workers

SERVERLESS_UDF = 1 << 30
MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def limit() -> int | None:
    """In bytes, or None if nothing sets one."""
    limits = list(_cgroup_limits(MEMBERSHIPS, CGROUPS))
    # Spark sets this from spark.executor.pyspark.memory as each task starts, so it is not remembered.
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    if databricks.is_serverless() and workers.in_spark_worker():
        limits.append(SERVERLESS_UDF)
    return min(limits, default=None)


@cache
def _cgroup_limits(memberships: Path, cgroups: Path) -> tuple[int, ...]:
    """Those of the process's control group and of each group above it, since all of them apply."""
    files = []
    with suppress(OSError):  # only Linux has control groups
        for line in memberships.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = PurePosixPath(name.lstrip("/"))
            # A container may be told its name on the host, and yet see its own group as the root.
            levels = (group, *group.parents)
            if not controllers:  # version 2
                files += [cgroups / level / "memory.max" for level in levels]
            elif "memory" in controllers.split(","):
                files += [cgroups / "memory" / level / "memory.limit_in_bytes" for level in levels]
    limits = []
    for file in files:
        with suppress(OSError, ValueError):  # a group without a limit has no such file, or says "max"
            limits.append(int(file.read_text()))
    return tuple(limits)
