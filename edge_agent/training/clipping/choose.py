"""Examines a model on synthetic records, and picks the fastest path that is exact for it."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from edge_agent.errors import BadInput
from edge_agent.training.clipping.allocator import keep_freed_memory
from edge_agent.training.clipping.chain import Chain
from edge_agent.training.clipping.clipper import (
    Clipper,
    Path,
    gradient_of_record,
    trainable,
)
from edge_agent.training.clipping.gradients import Gradients, bytes_held
from edge_agent.training.clipping.one_pass import RecordLoss, gradients_in_one_pass
from edge_agent.training.clipping.state import (
    Snapshot,
    draws_randomness,
    own_randomness,
    python_random_state,
)
from edge_agent.training.clipping.tracing import Trace
from edge_agent.training.clipping.validate import (
    Loss,
    precision,
    set_training_mode,
    validate,
)
from edge_agent.training.gpu.placing import raise_if_machine_fault

_CPU_CHUNK_BYTES = 64 << 20  # smaller chunks lose more to Python than they gain from the cache
_CHAIN_CHUNK_BYTES = 16 << 20
_CHUNKS_IN_A_GPU = 16
_KINK_ERROR = 0.05


def choose_clipper(model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> Clipper:
    """Put `model` in the mode for private training, and return its clipper.

    `inputs` and `targets` are a few synthetic records: real ones would make the choice, and any
    refusal, depend on private data. Raises `BadInput` for a model that can't be trained privately.
    """
    if min(len(inputs), len(targets)) < 2:
        raise ValueError("checking a model takes at least two synthetic records")
    set_training_mode(model)
    keep_freed_memory()
    with own_randomness(inputs.device), torch.enable_grad():
        record_loss = validate(model, loss, inputs, targets)
        snapshot = Snapshot(model)
        try:
            record_bytes, copy_records = _measure(model, record_loss, inputs, targets)
            snapshot.restore()
            one_pass = partial(gradients_in_one_pass, record_loss, trainable(model))
            _compare_paths(model, record_loss, one_pass, inputs, targets)
            snapshot.restore()
            chain = _find_chain(model, record_loss, inputs, targets)
        except BadInput:
            raise
        except Exception as error:
            raise_if_machine_fault(error)
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            return Clipper(model, record_loss, (inputs, targets), chunk_records=None, reason=reason)
        finally:
            snapshot.restore()
    budget = _CHAIN_CHUNK_BYTES if chain else _CPU_CHUNK_BYTES
    if inputs.is_cuda:
        budget = torch.cuda.get_device_properties(inputs.device).total_memory // _CHUNKS_IN_A_GPU
    # Every chunk reads all the weights, so a large model needs large chunks.
    budget = max(budget, 4 * sum(parameter.nbytes for parameter in model.parameters()))
    return Clipper(
        model,
        record_loss,
        (inputs, targets),
        chunk_records=max(1, budget // record_bytes),
        chain=chain,
        copy_records=copy_records,
    )


def _measure(
    model: nn.Module, record_loss: RecordLoss, inputs: Tensor, targets: Tensor
) -> tuple[int, bool]:
    """The bytes that a record takes in a chunk, and whether the model writes to its records."""
    parameters = trainable(model)
    records, labels = inputs.clone(), targets.clone()
    gradients = gradients_in_one_pass(record_loss, parameters, records, labels)
    writes = bool(records._version or labels._version)

    with _CountBytes() as activations:
        record_loss(records[:1], labels[:1])
    record_bytes = activations.total + sum(map(bytes_held, gradients.values())) // len(inputs)
    return record_bytes, writes


def _find_chain(
    model: nn.Module, record_loss: RecordLoss, inputs: Tensor, targets: Tensor
) -> Chain | None:
    """Only for a model that one pass has run, which shows that no record steers its code."""
    chance, snapshot, target = python_random_state(), Snapshot(model), targets[:1].clone()
    try:
        trace = Trace(model, inputs[:1], lambda record: record_loss(record, target))
        if python_random_state() != chance:
            return None
        chain = Chain.of(trace, model, target)
        snapshot.restore()
        _compare_paths(model, record_loss, chain.without_dropout().gradients, inputs, targets)
    except Exception as error:
        raise_if_machine_fault(error)
        return None
    return chain


def _compare_paths(
    model: nn.Module,
    record_loss: RecordLoss,
    path: Path,
    inputs: Tensor,
    targets: Tensor,
) -> None:
    """Raise unless `path` gives each record the gradient and the norm that autograd gives it."""

    def is_random() -> bool:
        return draws_randomness(
            lambda: record_loss(inputs[:1].clone(), targets[:1].clone()), inputs.device
        )

    if is_random():
        model.eval()  # the paths draw dropout masks differently; the caller restores the mode
        if is_random():
            raise ArithmeticError("the model is random in eval mode, so it cannot be checked")

    parameters = trainable(model)
    snapshot = Snapshot(model)
    fast = path(inputs.clone(), targets.clone())
    errors = []
    for index in range(len(inputs)):
        snapshot.restore()
        expected = gradient_of_record(record_loss, parameters, inputs[[index]], targets[[index]])
        alone = {at: each.only(torch.tensor([index])) for at, each in fast.items()}
        errors.append(_relative_error(alone, expected, parameters))
    errors = [error for error in errors if not math.isnan(error)] or [0.0]
    # Rounding can tip a ReLU or a max-pool the other way, so an odd record may differ by more.
    typical = 5 * precision(model)
    if statistics.median_low(errors) > typical or max(errors) > typical + _KINK_ERROR:
        raise ArithmeticError("one pass and plain autograd give different gradients")


@torch.no_grad()
def _relative_error(
    found: dict[int, Gradients], expected: dict[int, Tensor], parameters: Sequence[Tensor]
) -> float:
    """How far a record's gradient is off or its norm too small; NaN if autograd's isn't finite."""
    norm = math.hypot(*(float(each.norm()) for each in expected.values()))
    if not math.isfinite(norm):
        return math.nan
    distances = [float(expected[at].norm()) for at in expected.keys() - found.keys()]
    for at, each in found.items():
        gradient = parameters[at].new_zeros(parameters[at].shape, dtype=torch.float32)
        each.add_to(gradient, gradient.new_ones(1))
        shortfall = (gradient.norm() - each.squared_norms().sqrt()).clamp(min=0)
        distances += [float(shortfall), float((gradient - expected.get(at, 0)).norm())]
    distance = math.hypot(*distances)
    return distance / (norm + 1e-12) if math.isfinite(distance) else math.inf


class _CountBytes(TorchFunctionMode):
    """Adds up the sizes of the results of the torch functions that are called."""

    total = 1

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for part in result if isinstance(result, tuple) else (result,):
            if isinstance(part, Tensor) and part._base is None:
                self.total += part.numel() * part.element_size()
        return result
