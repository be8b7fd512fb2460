"""The entry point of the ``spark-file``, ``spark-gs`` and ``spark-s3`` artifact repositories.

MLflow loads this module while it is itself being imported. Importing MLflow here would lose the schemes
whenever this package is imported first, and anything else would slow every ``import mlflow``.
"""


def create_repository(
    artifact_uri: str, tracking_uri: str | None = None, registry_uri: str | None = None
) -> object:
    """Make the artifact repository for a ``spark-*`` URI. MLflow calls this."""
    from mlflow_spark_groups.storage.repository import SparkArtifactRepository

    return SparkArtifactRepository(artifact_uri, tracking_uri, registry_uri)
