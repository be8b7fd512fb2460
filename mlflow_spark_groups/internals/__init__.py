"""The private names of MLflow, Spark and pandas. Those of a fitted model are with its library in `frameworks`."""
