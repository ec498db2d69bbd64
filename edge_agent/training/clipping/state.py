"""What a forward pass could change, in a model or a generator, and so carry to the next record."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor, nn


class Snapshot:
    """A model's buffers and plain attributes, and on request the values of its parameters."""

    def __init__(self, model: nn.Module, *, parameters: bool = False) -> None:
        self._model = model
        self._parameters = parameters
        self._modules = [(m, dict(vars(m)), dict(m._buffers)) for m in model.modules()]
        self._values = {name: (t, t.detach().clone()) for name, t in self._tensors().items()}

    def changed(self) -> list[str]:
        """The names of the tensors that are new or differ."""
        return [
            name
            for name, tensor in self._tensors().items()
            if name not in self._values or not _identical(tensor, self._values[name][1])
        ]

    def restore(self) -> None:
        for module, attributes, buffers in self._modules:
            vars(module).clear()
            vars(module).update(attributes)
            module._buffers.clear()
            module._buffers.update(buffers)
        for tensor, value in self._values.values():
            if tensor.is_cuda and (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
                tensor.data.copy_(value)  # Comparing would mean waiting for the GPU.
            elif not _identical(tensor, value):
                tensor.data = value.clone()

    def _tensors(self) -> dict[str, Tensor]:
        tensors = dict(self._model.named_buffers())
        if self._parameters:
            tensors.update(self._model.named_parameters())
        return tensors


def draws_randomness(work: Callable[[], object], device: torch.device) -> bool:
    def state() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus(device))])

    before = state()
    work()
    return not torch.equal(before, state())


def own_randomness(device: torch.device) -> AbstractContextManager[None]:
    """Afterwards, torch's generators are as they were."""
    return torch.random.fork_rng(_gpus(device))


@contextmanager
def fixed_randomness() -> Iterator[None]:
    """The same draws on the CPU every time. Afterwards, the generators are as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _gpus(device: torch.device) -> list[torch.device]:
    return [device] if device.type == "cuda" else []


def python_random_state() -> bytes:
    """That of the generators which a recipe may use besides torch's."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _identical(tensor: Tensor, saved: Tensor) -> bool:
    if tensor.shape != saved.shape or tensor.dtype != saved.dtype:
        return False
    return torch.equal(tensor, saved) or torch.allclose(tensor, saved, 0, 0, equal_nan=True)
