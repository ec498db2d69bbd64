"""Computing the frozen start of a model once for each record, and training only the rest.

`tracing` writes down what a forward pass does. `split` divides that into a backbone and a head, and
checks the pair against the model. `keeping` serves the backbone's results from disk.
"""
