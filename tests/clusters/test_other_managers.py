"""The main job on Spark Connect and on YARN, with executors that lack the package and a writable HOME."""

import os
from functools import partial

import pytest

from tests.clusters import jobs, serverless
from tests.support.clusters import connect_server, node_environment, spark_home, unprivileged, yarn_cluster
from tests.support.driver import spark_driver

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def connect(folder, bare_python):
    jar = os.environ.get("TEST_CONNECT_JAR")
    if not jar and not any(spark_home().glob("jars/spark-connect_*")):
        pytest.skip("this PySpark has no Connect server: set TEST_CONNECT_JAR")
    with connect_server(folder, bare_python, jar) as url, spark_driver(url, folder) as driver:
        yield driver


@pytest.mark.core
def test_connect(connect, experiment_at):
    _, relayed = connect.run(jobs.main_job, experiment_at("proxy"), jobs.Homely())
    assert not relayed


@pytest.mark.core
def test_connect_with_a_store_that_only_the_client_sees(connect, experiment_at, folder):
    # There MLflow's spark_udf has each worker download the model itself, so only transform can score.
    connect.run(
        jobs.main_job, experiment_at(str(folder / "private" / "client")), jobs.Homely(), through_udf=False
    )


@pytest.mark.parametrize("shared", [True, False])
def test_training_and_scoring_without_caching_or_settings(connect, experiment_at, folder, shared):
    where = "proxy" if shared else str(folder / "private" / "client")
    _, relayed = connect.run(serverless.main_job, experiment_at(where), through_udf=shared)
    assert relayed != shared


def test_settings_that_a_session_hides_are_worked_out(connect):
    assert connect.run(serverless.hidden_settings, "true", "Asia/Tokyo") == (False, "Asia/Tokyo")
    assert connect.run(serverless.hidden_settings, "false", "GMT-3") == (True, "-03:00")


def test_workers_and_not_the_driver_say_what_fits_their_cache(connect):
    assert connect.run(serverless.fit_with_a_small_driver, [200 << 20, 2 << 30]) == [True, False]


@pytest.mark.skipif("TEST_YARN_JARS" not in os.environ, reason="set TEST_YARN_JARS")
def test_yarn(folder, bare_python, experiment_at):
    settings = {
        "spark.yarn.jars": f"local:{spark_home()}/jars/*",
        "spark.yarn.stagingDir": (folder / "staging").as_uri(),
        "spark.executor.instances": "1",
        "spark.executor.cores": "2",
    }
    with yarn_cluster(folder, os.environ["TEST_YARN_JARS"]) as conf:
        # YARN must read what the driver stages, so they are one user.
        env = node_environment(folder) | {"HADOOP_CONF_DIR": str(conf), "PYSPARK_PYTHON": bare_python}
        env["HOME"] = env["TMPDIR"]
        with spark_driver("yarn", folder, settings, env, partial(unprivileged, folder=folder)) as driver:
            uri, relayed = driver.run(jobs.main_job, experiment_at("gs"), jobs.Homely())
            place = driver.run(jobs.place_of, uri)
    assert not relayed and place["user"] != 0 and place["home"] not in ("/home/", env["HOME"])
