name: mlflow-spark-groups
channels:
  - conda-forge
dependencies:
  - python=3.11
  - openjdk=17
  - pip
  - pip:
      # This checkout: conda runs pip in the folder of this file. The requirements are in setup.py.
      - .[spark,s3,gcs,examples]
