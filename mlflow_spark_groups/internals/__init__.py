"""Every private name of MLflow, Spark, pandas and scikit-learn that the package relies on."""
