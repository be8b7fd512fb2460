"""A Spark driver in a process of its own, which runs the functions that a test sends it."""

import os
import signal
import socket
import sys
import traceback
import uuid
from contextlib import contextmanager
from multiprocessing.connection import Connection
from unittest import mock

from tests.support.clusters import QUICK_JVM, REPOSITORY
from tests.support.processes import running

# What fixtures set for one test. The driver outlives them, so each call carries their present values.
FOLLOWING = ("AWS_", "GOOGLE_", "MLFLOW_", "STORAGE_")


class Driver:
    def __init__(self, process, connection, log):
        self.process, self._connection, self._log = process, connection, log

    def start(self, function, *arguments, **keywords):
        """Begin ``function(spark, ...)``, which must be importable."""
        variables = {name: value for name, value in os.environ.items() if name.startswith(FOLLOWING)}
        self._connection.send((function, arguments, keywords, variables))

    def result(self):
        try:
            value, error, trace = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"The driver ended:\n{self._log.read_text()[-4000:]}") from None
        if error is not None:
            error.add_note(trace)
            raise error
        return value

    def run(self, function, *arguments, **keywords):
        self.start(function, *arguments, **keywords)
        return self.result()


@contextmanager
def spark_driver(master, folder, settings=None, env=None, wrap=lambda command: command):
    (ours, theirs), log = socket.socketpair(), folder / f"driver-{uuid.uuid4().hex}.log"
    # Not through PYTHONPATH, which Spark would hand on to the executors.
    script = f"import sys; sys.path.insert(0, {str(REPOSITORY)!r}); import {__name__} as it; it.serve()"
    options = {"stdin": theirs, "cwd": folder, "env": os.environ | (env or {})}
    with (
        running(wrap([sys.executable, "-c", script]), log, **options) as process,
        Connection(ours.detach()) as connection,
    ):
        theirs.close()
        connection.send((master, settings or {}))
        yield Driver(process, connection, log)


def serve():
    from pyspark.sql import SparkSession

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    os.umask(0)  # so that executors, who are another user, can write in a shared folder
    connection = Connection(os.dup(0))
    master, settings = connection.recv()
    if master.startswith("sc://"):
        builder = SparkSession.builder.remote(master)
    else:
        quick = {"spark.executor.extraJavaOptions": QUICK_JVM}
        small = {"spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "4"}
        builder = SparkSession.builder.master(master).config(map=quick | small | settings)
    spark = builder.getOrCreate()
    while True:
        function, arguments, keywords, variables = connection.recv()
        others = {name: value for name, value in os.environ.items() if not name.startswith(FOLLOWING)}
        try:
            with mock.patch.dict(os.environ, others | variables, clear=True):
                connection.send((function(spark, *arguments, **keywords), None, None))
        except BaseException as error:
            ours = type(error).__module__.startswith(("mlflow_spark_groups", "builtins"))
            sent = error if ours and isinstance(error, Exception) else RuntimeError(repr(error))
            connection.send((None, sent, traceback.format_exc()))
