"""Starting and stopping the programs that tests and benchmarks talk to."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(0.05)
    return result


@contextmanager
def running(command, log, ready=None, **options):
    """Run a program in a process group of its own, from when ``ready()`` holds until the block ends."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            [str(part) for part in command],
            **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | options,
            start_new_session=True,
        )

    def started():
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} ended early:\n{Path(log).read_text(errors='replace')[-4000:]}")
        return ready()

    try:
        if ready:
            wait_until(started, f"the program that writes {log}")
        yield process
    finally:
        # YARN's containers and Spark's Python daemons leave the group.
        for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
