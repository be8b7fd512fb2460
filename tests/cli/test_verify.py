"""The verify command."""

import json

import pytest
from click.testing import CliRunner

from mlflow_spark_groups.cli import main
from tests.cli.commands import train

pytestmark = pytest.mark.usefixtures("experiment")


def test_verify_finds_a_changed_byte(cli, sales, tmp_path):
    uri = train(cli)["model_uri"]
    assert json.loads(cli("verify", uri, "--json"))["ok"]
    (shard,) = tmp_path.glob("artifacts/**/shards/*.parquet")
    shard.write_bytes(b"X" + shard.read_bytes()[1:])
    result = CliRunner().invoke(main, ["verify", uri])
    assert result.exit_code == 1 and shard.name in result.stdout
