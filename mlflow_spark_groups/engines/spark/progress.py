"""A progress bar for a Spark action."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

from mlflow_spark_groups.engines.spark import partitioning

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_GROUP = "spark.jobGroup.id"


@contextmanager
def task_progress(spark: SparkSession, label: str | None) -> Iterator[None]:
    """Count the tasks of the jobs run inside, and cancel them if the caller is interrupted."""
    context = partitioning.context(spark)
    if context is None:  # Spark Connect shows a bar of its own, and cancels on Ctrl-C
        with tqdm(desc=label, total=1, unit="job", disable=not label) as bar:
            yield
            bar.update()
        return
    users_group = context.getLocalProperty(_GROUP)
    tracker = context.statusTracker()
    done = threading.Event()
    group = users_group or uuid.uuid4().hex
    earlier = set(tracker.getJobIdsForGroup(group))

    def refresh() -> None:
        jobs = [tracker.getJobInfo(job) for job in sorted(set(tracker.getJobIdsForGroup(group)) - earlier)]
        if jobs and jobs[-1] and (stage := tracker.getStageInfo(max(jobs[-1].stageIds))):
            bar.total, bar.n = stage.numTasks, stage.numCompletedTasks
        bar.refresh()

    def watch() -> None:
        while label and not done.wait(1):
            refresh()

    context.setLocalProperty(_GROUP, group)
    with tqdm(desc=label, total=1, unit="task", disable=not label) as bar:
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        except KeyboardInterrupt:
            context.cancelJobGroup(group)
            raise
        finally:
            done.set()
            watcher.join()
            context.setLocalProperty(_GROUP, users_group)
        bar.n = bar.total
