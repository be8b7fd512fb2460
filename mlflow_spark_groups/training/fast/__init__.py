from mlflow_spark_groups.training.fitter import Fitter as fitter
