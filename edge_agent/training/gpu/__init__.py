"""What a GPU needs so that training on it keeps the promises that it keeps on a CPU.

`placing` puts a model on it, and tells its faults from a recipe's. `guards` let one bad record fail
alone.
"""
