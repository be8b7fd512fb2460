"""The entry point of the ``spark-file``, ``spark-gs`` and ``spark-s3`` artifact repositories.

MLflow loads this module while it is itself being imported. Importing MLflow here would lose the schemes
whenever this package is imported first, and anything else would slow every ``import mlflow``.
"""


def create_repository(artifact_uri: str, **options: str | None) -> object:
    """Make the repository for a ``spark-*`` URI. MLflow calls this, with options that vary by its version."""
    from mlflow_spark_groups.storage.repository import SparkArtifactRepository

    return SparkArtifactRepository(artifact_uri, **options)
