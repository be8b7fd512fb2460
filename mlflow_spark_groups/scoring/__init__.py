"""Routes rows to their models. pyfunc, `predict` and `transform` all call `routing.score`."""
