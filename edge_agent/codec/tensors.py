"""Between a flat vector of weights and named tensors, with no need for torch."""

import hashlib
from importlib import import_module

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from edge_agent.codec.layout import Entry, Layout
from edge_agent.codec.uplink import Floats


def frozen_digest(frozen: bytes) -> bytes:
    return hashlib.sha256(frozen).digest()


def named(layout: Layout, weights: Floats, frozen: bytes) -> dict[str, NDArray[np.generic]]:
    """The state dict. `frozen` holds the frozen entries' bytes end to end, in order."""
    tensors = {
        entry.name: weights[place].astype(_dtype(entry), copy=False).reshape(entry.shape)
        for entry, place in layout.trainable
    }
    offset = 0
    for entry in layout.entries:
        if entry.same_as is not None:
            tensors[entry.name] = tensors[entry.same_as]
        elif not entry.trainable:
            values = np.frombuffer(frozen, _dtype(entry), entry.size, offset)
            tensors[entry.name] = values.reshape(entry.shape)
            offset += values.nbytes
    return tensors


def safetensors_file(layout: Layout, weights: Floats, frozen: bytes, version: int) -> bytes:
    return safetensors.numpy.save(named(layout, weights, frozen), {"version": str(version)})


def _dtype(entry: Entry) -> np.dtype[np.generic]:
    if entry.dtype == "bfloat16":
        import_module("ml_dtypes")  # It teaches NumPy the name, and is slow to import.
    return np.dtype(entry.dtype)
