"""What training and scoring share on Spark. pyspark itself is imported only by functions that need it."""
