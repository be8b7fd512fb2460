"""MLflow's side of a pack: MLmodel, logging, pyfunc, the signature and the requirements."""
