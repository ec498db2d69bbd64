"""A model as a backbone, whose results for a record never change, and a head, which is the rest."""

import logging
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_unflatten

from edge_agent.training.clipping import Clipper, choose_clipper
from edge_agent.training.clipping.clipper import gradient_of_record, trainable
from edge_agent.training.clipping.one_pass import apart, gradients_in_one_pass
from edge_agent.training.clipping.state import Snapshot, own_randomness, python_random_state
from edge_agent.training.clipping.tracing import RECORD, Program, Slot, Trace, Untraceable
from edge_agent.training.clipping.validate import (
    Loss,
    close,
    for_one_record,
    precision,
    set_training_mode,
)
from edge_agent.training.gpu.placing import raise_if_machine_fault

log = logging.getLogger(__name__)

# Reading a record's features costs about as much as computing this many values, and 4 for each.
_READING_COST, _COST_A_VALUE = 500, 4
_VALUES_AT_ONCE = 1 << 24
_EXACT_IN_FLOAT32 = (torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.uint8)


class Backbone:
    """Gives each record one row of features, in a type that holds them all without loss."""

    def __init__(self, trace: Trace, slots: Sequence[Slot]) -> None:
        self.parts = [(trace.tensors[slot].shape, trace.tensors[slot].dtype) for slot in slots]
        self.width = sum(shape.numel() for shape, _ in self.parts)
        narrow = all(dtype in _EXACT_IN_FLOAT32 for _, dtype in self.parts)
        self.dtype = torch.float32 if narrow else torch.float64
        self._program = Program(trace, [RECORD], slots)
        self.cost = sum(call.cost for call in self._program.calls)
        values = 1 + sum(call.values for call in self._program.calls)
        self._records_at_once = max(1, _VALUES_AT_ONCE // values)

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.new_empty(len(inputs), self.width, dtype=self.dtype)
        for start in range(0, len(inputs), self._records_at_once):
            some = slice(start, start + self._records_at_once)
            chunk = inputs[some]
            (rows[some],) = self._row(chunk) if len(chunk) == 1 else apart(self._row, chunk)
        return rows

    def _row(self, record: Tensor) -> list[Tensor]:
        return [torch.cat([part.reshape(-1).to(self.dtype) for part in self._program(record)])]


class Head(nn.Module):
    """Takes rows of features, and has the model's own trainable parameters, in their order."""

    def __init__(
        self, model: nn.Module, backbone: Backbone, slots: Sequence[Slot], trace: Trace, x: Tensor
    ) -> None:
        super().__init__()
        self.trained = nn.ParameterList(trainable(model))
        model.eval()
        scoring = Trace(model, x[:1])
        self._programs = [Program(each, slots, each.outputs) for each in (scoring, trace)]
        self._output_form = trace.output_form
        # Those of a batch, since a bare squeeze() takes a dimension more from one record.
        self._shapes = [(1, *each.shape[1:]) for each in tree_leaves(model(x.clone()))]
        self._parts = backbone.parts
        self._sizes = [shape.numel() for shape, _ in backbone.parts]

    def forward(self, rows: Tensor) -> object:
        if rows.shape[0] == 1:
            return tree_unflatten(self._one(rows), self._output_form)
        outputs = [each.flatten(0, 1) for each in apart(self._one, rows)]
        return tree_unflatten(outputs, self._output_form)

    def _one(self, row: Tensor) -> list[Tensor]:
        pieces = row.split_with_sizes(self._sizes, 1) if len(self._sizes) > 1 else (row,)
        features = (_as(each, *part) for each, part in zip(pieces, self._parts, strict=True))
        outputs = zip(self._programs[self.training](*features), self._shapes, strict=True)
        return [_as(output, shape, output.dtype) for output, shape in outputs]


class Split:
    def __init__(self, backbone: Backbone, head: Head, loss: Loss, x: Tensor, y: Tensor) -> None:
        self.backbone, self.head = backbone, head
        self._loss = loss
        self.synthetic = backbone(x), y

    @cached_property
    def clipper(self) -> Clipper:
        return choose_clipper(self.head, self._loss, *self.synthetic)


def find_split(model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> Split | None:
    """None where it would save little, or cannot be shown to equal the model.

    The records are synthetic, so that the choice does not depend on private data.
    """
    snapshot = Snapshot(model)
    try:
        with own_randomness(inputs.device), torch.enable_grad():
            return _split(model, loss, inputs, targets)
    except Exception as error:
        raise_if_machine_fault(error)
        log.debug("The model's frozen features cannot be kept: %r", error)
        return None
    finally:
        snapshot.restore()


def _split(model: nn.Module, loss: Loss, inputs: Tensor, targets: Tensor) -> Split | None:
    chance = python_random_state()
    set_training_mode(model)
    trace = Trace(model, inputs[:1])
    varying = Program(trace, [RECORD], trace.outputs).calls
    crossing = [slot for call in varying if call.varies for slot in call.reads] + trace.outputs
    slots = list(dict.fromkeys(slot for slot in crossing if not trace.varies(slot)))
    backbone = Backbone(trace, slots)
    if backbone.cost < _READING_COST + _COST_A_VALUE * backbone.width:
        return None
    if any(dtype.is_complex for _, dtype in backbone.parts):
        raise Untraceable("the features are complex")
    split = Split(backbone, Head(model, backbone, slots, trace, inputs), loss, inputs, targets)
    set_training_mode(model)
    for _ in ("train", "eval"):
        _require_same(model, split, loss, inputs, targets)
        model.eval()
        split.head.eval()
    if python_random_state() != chance:
        raise Untraceable("the model draws from Python's or NumPy's generator")
    return split


def _require_same(
    model: nn.Module, split: Split, loss: Loss, inputs: Tensor, targets: Tensor
) -> None:
    """Raise unless the split gives the model's outputs and gradients, in the present mode."""
    parameters, tolerance = trainable(model), precision(model)
    record_loss = for_one_record(model, loss, model(inputs[:2].clone()))
    # This raises where a record's or a weight's values steer Python code, which no trace follows.
    gradients_in_one_pass(record_loss, parameters, inputs[:2].clone(), targets[:2].clone())

    def results(module: nn.Module, record: Tensor, target: Tensor) -> list[Tensor]:
        torch.manual_seed(0)  # the same dropout masks for both
        outputs = tree_leaves(module(record.clone()))
        own_loss = record_loss if module is model else lambda x, y: loss(module(x), y)
        gradients = gradient_of_record(own_loss, parameters, record.clone(), target.clone())
        return [torch.cat([t.flatten() for t in each]) for each in (outputs, gradients.values())]

    for at in range(1, len(inputs)):
        expected = results(model, inputs[[at]], targets[[at]])
        found = results(split.head, split.synthetic[0][[at]], targets[[at]])
        for ours, theirs in zip(found, expected, strict=True):
            scale = theirs.float().norm()
            if not (scale.isfinite() and close(ours, theirs, tolerance, scale)):
                raise Untraceable("the backbone and the head together differ from the model")


def _as(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tensor = tensor if tensor.shape == shape else tensor.reshape(shape)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
