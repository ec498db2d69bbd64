"""Between Flower's named arrays and the flat vector of trainable weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_agent.codec import tensors
from edge_agent.codec.layout import Layout
from edge_agent.codec.uplink import Floats
from edge_agent.errors import BadInput

Arrays = Mapping[str, NDArray[Any]]


def flatten(layout: Layout, frozen: bytes, arrays: Arrays) -> Floats:
    """Frozen and tied entries may be left out."""
    entries = {entry.name: entry for entry in layout.entries}
    if missing := [entry.name for entry, _ in layout.trainable if entry.name not in arrays]:
        raise BadInput(f"Flower's model has no {missing[0]}")
    for name, array in arrays.items():
        if name not in entries or array.shape != entries[name].shape:
            own = entries.get(name, "absent")
            raise BadInput(f"{name} is {list(array.shape)} in Flower's model, and {own} here")
        if array.dtype.kind not in "fiub":
            raise BadInput(f"Flower's {name} does not hold real numbers")
    with np.errstate(over="ignore"):
        parts = [arrays[entry.name].astype(np.float32).ravel() for entry, _ in layout.trainable]
    weights = np.concatenate(parts)
    if not np.isfinite(weights).all():
        raise BadInput("Flower's model has values that are not finite")
    for name, own_array in tensors.named(layout, weights, frozen).items():
        if name not in arrays or entries[name].trainable:
            continue
        # Flower averages these too, which rounds them.
        if not np.allclose(arrays[name], own_array.astype(np.float64), rtol=1e-3):
            raise BadInput(f"{name} is frozen here, and has other values in Flower's model")
    return weights


def with_weights(layout: Layout, weights: Floats, arrays: Arrays) -> Arrays:
    """The same names as Flower sent, since its strategies require that of every reply."""
    own = {entry.name: weights[place].reshape(entry.shape) for entry, place in layout.trainable}
    own |= {entry.name: own[entry.same_as] for entry in layout.entries if entry.same_as in own}
    return {name: own.get(name, array) for name, array in arrays.items()}
