from mlflow_spark_groups.cli import main

main(prog_name="mlflow-spark-groups")
