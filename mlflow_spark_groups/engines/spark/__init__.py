"""Spark's side of training and scoring. pyspark itself is imported only by functions that need it."""
