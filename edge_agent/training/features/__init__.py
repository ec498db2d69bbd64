"""Computing the frozen start of a model once for each record, and training only the rest.

`split` divides the trace of a forward pass into a backbone and a head, and checks the pair against
the model. `keeping` serves the backbone's results from disk.
"""
