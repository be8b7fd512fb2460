"""Fits the groups of a sorted stream of Arrow batches. Spark and pandas are two drivers of `fitting`."""
