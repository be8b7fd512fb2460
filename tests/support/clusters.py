"""Real Spark clusters on loopback, whose executors are as poor as those of a managed cluster."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from xml.sax.saxutils import escape

from tests.support.processes import free_ports, listening, running, wait_until

REPOSITORY = Path(__file__).parents[2]
NOBODY = 65534
# For short jobs. With the first option alone, compiled code would get a fifth of its usual room.
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m -XX:+UseSerialGC"


def spark_home():
    return Path(find_spec("pyspark").origin).parent


@cache
def can_isolate():
    """Whether this process may change user and mount in private: in practice, whether it is root on Linux."""
    command = ["unshare", "--mount", "setpriv", f"--reuid={NOBODY}", "true"]
    return bool(shutil.which("unshare")) and subprocess.run(command, capture_output=True).returncode == 0


@contextmanager
def open_folder():
    """A scratch folder that another user can write, unlike pytest's."""
    with tempfile.TemporaryDirectory(prefix="cluster-", ignore_cleanup_errors=True) as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)


def unprivileged(command, folder):
    """A command that runs another as a user who cannot write /home/, and has ``folder/private`` to itself.

    Python may be installed under a folder that such a user cannot enter. In a private mount namespace,
    that folder is covered by an empty one, into which only the installation is bound.
    """
    if not can_isolate():
        return command
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, REPOSITORY)}
    closed = {path: [up for up in path.parents if not up.stat().st_mode & 0o001] for path in needed}
    stages = {path: Path(tempfile.mkdtemp(dir=folder)) for path in sorted(needed) if closed[path]}
    (folder / "private").mkdir(exist_ok=True)
    steps = [
        *(["mount", "--bind", path, stage] for path, stage in stages.items()),
        *(["mount", "-t", "tmpfs", "-o", "mode=755", "none", up] for up in {closed[p][-1] for p in stages}),
        *(["mount", "--move", "--mkdir", stage, path] for path, stage in stages.items()),
        ["mount", "-t", "tmpfs", "none", folder / "private"],
        ["exec", "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", *command],
    ]
    return _in_private(steps)


def with_small_disk(command, folder):
    """A command that runs another, for which ``folder`` is a file system of 64 KiB."""
    mount = ["mount", "--mkdir", "-t", "tmpfs", "-o", "size=64k", "none", folder]
    return _in_private([mount, ["exec", *command]]) if can_isolate() else command


def _in_private(steps):
    return ["unshare", "--mount", "sh", "-c", " && ".join(shlex.join(map(str, step)) for step in steps)]


def node_environment(folder):
    """What a machine of the cluster has: no credentials, no settings, and the HOME that YARN gives."""
    kept = ("PATH", "JAVA_HOME", "MLFLOW_DISABLE_TELEMETRY", "AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK")
    (scratch := folder / "tmp").mkdir(exist_ok=True)
    scratch.chmod(0o1777)
    (core,) = spark_home().glob("jars/spark-core_*")
    return {name: os.environ[name] for name in kept if name in os.environ} | {
        "HOME": "/home/",
        "TMPDIR": str(scratch),
        "SPARK_HOME": str(spark_home()),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_SCALA_VERSION": core.name.split("_")[1].split("-")[0],
        # Should a job's endpoint fail to follow it, the SDKs still stay on loopback.
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
        "API_ENDPOINT_OVERRIDE": "http://127.0.0.1:1",
    }


def python_without(folder, *hidden):
    """An interpreter with this one's libraries, less those whose files have one of these in their names."""
    venv.create(folder, symlinks=True)
    (site,) = Path(folder).glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in hidden):
            (site / entry.name).symlink_to(entry)
    return str(Path(folder, "bin", "python"))


@contextmanager
def standalone_cluster(folder):
    """The URL of a master with two workers. Their host names differ, or Spark would never speculate."""
    port, *pages = free_ports(4)
    url = f"spark://127.0.0.1:{port}"
    java = ["java", *QUICK_JVM.split(), "-Xmx256m", "-Dspark.master.rest.enabled=false"]
    java += ["-cp", f"{spark_home()}/jars/*"]
    log = folder / "master.log"
    with ExitStack() as stack:
        master = [*java, "org.apache.spark.deploy.master.Master", "-h", "127.0.0.1", "-p", port]
        options = {"cwd": folder, "env": node_environment(folder)}
        stack.enter_context(
            running([*master, "--webui-port", pages[0]], log, lambda: listening(port), **options)
        )
        for host, page in zip(("127.0.0.1", "localhost"), pages[1:], strict=True):
            worker = [*java, "org.apache.spark.deploy.worker.Worker", "-h", host, "--webui-port", page]
            worker += ["-c", 8, "-m", "8g", "-d", folder / f"work-{host}", url]
            options = {"cwd": folder, "env": node_environment(folder)}
            stack.enter_context(
                running(unprivileged(worker, folder), folder / f"worker-{host}.log", **options)
            )
        wait_until(lambda: log.read_text().count("Registering worker") >= 2, f"the workers in {folder}")
        yield url


@contextmanager
def connect_server(folder, python, jar=None):
    """The URL of a Spark Connect server. PySpark 3.5 does not bring one, so there it needs the ``jar``."""
    (port,) = free_ports(1)
    settings = {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.driver.extraJavaOptions": QUICK_JVM,
        "spark.sql.shuffle.partitions": 4,
        "spark.ui.enabled": "false",
    }
    command = [spark_home() / "bin" / "spark-submit", "--master", "local[2]"]
    command += ["--jars", jar] if jar else []
    command += [part for name, value in settings.items() for part in ("--conf", f"{name}={value}")]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    options = {"cwd": folder, "env": node_environment(folder) | {"PYSPARK_PYTHON": python}}
    with running(unprivileged(command, folder), folder / "connect.log", lambda: listening(port), **options):
        yield f"sc://127.0.0.1:{port}"


@contextmanager
def yarn_cluster(folder, jars):
    """The HADOOP_CONF_DIR of a resource manager and a node manager, from hadoop-client-minicluster."""
    manager = ["", ".scheduler", ".resource-tracker", ".admin", ".webapp"]
    names = [f"resourcemanager{part}" for part in manager]
    names += [f"nodemanager{part}" for part in ("", ".localizer", ".webapp")]
    ports = free_ports(len(names))
    settings = {f"yarn.{name}.address": f"127.0.0.1:{port}" for name, port in zip(names, ports, strict=True)}
    settings |= {
        "yarn.resourcemanager.scheduler.class": (
            "org.apache.hadoop.yarn.server.resourcemanager.scheduler.fifo.FifoScheduler"
        ),
        "yarn.nodemanager.hostname": "127.0.0.1",
        "yarn.nodemanager.local-dirs": f"{folder}/yarn-local",
        "yarn.nodemanager.log-dirs": f"{folder}/yarn-logs",
        "yarn.nodemanager.vmem-check-enabled": "false",
        "yarn.nodemanager.disk-health-checker.enable": "false",
        "yarn.nodemanager.env-whitelist": ",".join(node_environment(folder).keys() - {"HOME"}),
    }
    rows = [f"<property><name>{k}</name><value>{escape(v)}</value></property>" for k, v in settings.items()]
    (conf := folder / "yarn-conf").mkdir()
    (conf / "yarn-site.xml").write_text(f"<configuration>{''.join(rows)}</configuration>")
    java = ["java", *QUICK_JVM.split(), "--add-opens=java.base/java.lang=ALL-UNNAMED", "-Xmx512m"]
    java += ["-cp", f"{conf}:{spark_home()}/jars/*:{jars}/*"]
    java_home = Path(shutil.which("java")).resolve().parents[1]
    options = {"cwd": folder, "env": {"JAVA_HOME": str(java_home)} | node_environment(folder)}
    server = "org.apache.hadoop.yarn.server"
    manager = [*java, f"{server}.resourcemanager.ResourceManager"]
    node = unprivileged([*java, f"{server}.nodemanager.NodeManager"], folder)
    with (
        running(manager, folder / "resource-manager.log", lambda: listening(ports[0]), **options),
        running(node, folder / "node-manager.log", lambda: listening(ports[-1]), **options),
    ):
        yield conf
