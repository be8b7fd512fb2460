"""A progress bar for a Spark action.

Spark tells the driver nothing of a Python task until it ends, so tasks send their counts as UDP datagrams. Where
those do not arrive, the bar goes by finished tasks.
"""

from __future__ import annotations

import socket
import struct
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlflow_spark_groups.engines.progress import Progress
from mlflow_spark_groups.engines.spark import partitioning

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_GROUP = "spark.jobGroup.id"
_REPORT = struct.Struct(
    "!16s3Q"
)  # the job's token, a partition, and the groups and rows that it has finished


@dataclass
class Reporter:
    """A task's end of the bar. With no address it sends nothing."""

    address: tuple[str, int] | None = None
    token: bytes = b""
    groups: int = 0
    rows: int = 0

    def send(self, partition: int, groups: int, rows: int) -> None:
        self.groups, self.rows = self.groups + groups, self.rows + rows
        if self.address:
            with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sender:
                sender.sendto(_REPORT.pack(self.token, partition, self.groups, self.rows), self.address)


@contextmanager
def task_progress(spark: SparkSession, label: str | None, rows: int) -> Iterator[Reporter]:
    """Show how far the jobs run inside are with ``rows``, and cancel them if the caller is interrupted."""
    context = partitioning.context(spark)
    if context is None:  # Spark Connect shows a bar of its own, and cancels on Ctrl-C
        with Progress(label, rows) as bar:
            yield Reporter()
            bar.advance(0, rows)
        return
    users_group, tracker = context.getLocalProperty(_GROUP), context.statusTracker()
    group, done, reporter = (
        users_group or uuid.uuid4().hex,
        threading.Event(),
        Reporter(token=uuid.uuid4().bytes),
    )
    earlier, reports = set(tracker.getJobIdsForGroup(group)), {-1: (0, 0)}

    def refresh() -> None:
        with suppress(OSError):  # which says that no more have come
            while True:
                data = inbox.recv(_REPORT.size)
                if len(data) == _REPORT.size and data.startswith(reporter.token):
                    _, partition, groups, finished = _REPORT.unpack(data)
                    reports[partition] = max((groups, finished), reports.get(partition, (0, 0)))
        groups, finished = map(sum, zip(*reports.values(), strict=True))
        if not groups and not done.is_set():
            jobs = [
                tracker.getJobInfo(job) for job in sorted(set(tracker.getJobIdsForGroup(group)) - earlier)
            ]
            if jobs and jobs[-1] and (stage := tracker.getStageInfo(max(jobs[-1].stageIds))):
                finished = rows * stage.numCompletedTasks // max(1, stage.numTasks)
        bar.advance(groups - bar.groups, min(finished, rows) - bar.n)

    def watch() -> None:
        while label and not done.wait(0.5):
            refresh()

    context.setLocalProperty(_GROUP, group)
    with Progress(label, rows) as bar, socket.socket(type=socket.SOCK_DGRAM) as inbox:
        inbox.setblocking(False)
        if label:
            with suppress(OSError):
                inbox.bind((context.getConf().get("spark.driver.host") or "127.0.0.1", 0))
                reporter.address = inbox.getsockname()
        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield reporter
        except KeyboardInterrupt:
            context.cancelJobGroup(group)
            raise
        finally:
            done.set()
            watcher.join()
            context.setLocalProperty(_GROUP, users_group)
        refresh()
        bar.n = rows
