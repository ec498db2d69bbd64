"""A model's forward pass on one record, as a list of torch calls, any part of which can be rerun.

The trace holds for every record only if no record's values steer the Python code. Its users make
sure of that with vmap, under which such code raises.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves

from edge_agent.training.clipping.state import draws_randomness

_PRODUCTS = {"linear", "matmul", "mm", "bmm", "multi_head_attention_forward", "lstm", "gru"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_MULTIPLY_ADDS_A_VALUE = 16  # as many as fit in the time that it takes to write one


class Untraceable(Exception):
    """The forward pass does something that a list of calls would not repeat."""


@dataclass(frozen=True)
class Slot:
    """A tensor as one call left it. The record is the result of call -1."""

    call: int
    place: int


RECORD = Slot(-1, 0)


@dataclass(frozen=True)
class Call:
    """It `varies` if it may give the same record another result, through training or chance."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: tuple[Slot, ...]
    overwrites: tuple[Slot, ...]
    with_grad: bool
    varies: bool
    values: int
    cost: int


class Trace(TorchFunctionMode):
    """Of the model, or of a function `run` that calls it."""

    def __init__(
        self, model: nn.Module, record: Tensor, run: Callable[[Tensor], Any] | None = None
    ) -> None:
        self.calls: list[Call] = []
        self.tensors: dict[Slot, Tensor] = {}
        self._trained = {id(each) for each in model.parameters() if each.requires_grad}
        self._device = record.device
        self._slots: dict[int, Slot] = {}
        self._versions: dict[int, int] = {}
        self._constants: list[Tensor] = []
        self._assign(RECORD, record := record.clone())
        with self:
            output = (run or model)(record)
        leaves, self.output_form = tree_flatten(output)
        self._require_unchanged([*leaves, *self._constants])
        self.outputs = [self._slots[id(leaf)] for leaf in leaves]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        given = tree_leaves((args, kwargs))
        tensors = [each for each in given if isinstance(each, Tensor)]
        self._require_unchanged(tensors)
        before, results = [each._version for each in tensors], []
        random = draws_randomness(lambda: results.append(func(*args, **kwargs)), self._device)
        (result,) = results
        written = [each for each, was in zip(tensors, before, strict=True) if each._version != was]
        reads = tuple(self._slots[id(each)] for each in tensors if id(each) in self._slots)
        varies = random or any(
            isinstance(each, torch.Generator)
            or id(each) in self._trained
            or (id(each) in self._slots and self.varies(self._slots[id(each)]))
            for each in given
        )
        made = [each for each in _parts(result) if isinstance(each, Tensor)]
        if not (reads or varies) or not (made or written):
            return result  # a constant, or a shape, which is the same for every record

        for each, version in zip(tensors, before, strict=True):
            if id(each) not in self._slots:
                self._versions.setdefault(id(each), version)
                self._constants.append(each)
        if not written and any(result is each for each in tensors):
            result = made[0].view_as(made[0])  # so that the input keeps its own slot
        overwrites = tuple(self._slots[id(each)] for each in written)
        values = sum(each.numel() for each in made if _is_new(each, tensors))
        cost = values + values * _depth(func, tensors) // _MULTIPLY_ADDS_A_VALUE
        arguments = _replaced((tuple(args), kwargs), Tensor, lambda t: self._slots.get(id(t), t))
        facts = reads, overwrites, torch.is_grad_enabled(), varies, values, cost
        self.calls.append(Call(func, arguments[0], arguments[1], *facts))
        for place, each in enumerate([*_parts(result), *written]):
            if isinstance(each, Tensor):
                self._assign(Slot(len(self.calls) - 1, place), each)
        return result

    def varies(self, slot: Slot) -> bool:
        return slot != RECORD and self.calls[slot.call].varies

    def _assign(self, slot: Slot, tensor: Tensor) -> None:
        self.tensors[slot] = tensor  # This also keeps its id from being used again.
        self._slots[id(tensor)] = slot
        self._versions[id(tensor)] = tensor._version

    def _require_unchanged(self, tensors: Iterable[Tensor]) -> None:
        if any(self._versions.get(id(t), t._version) != t._version for t in tensors):
            raise Untraceable("a tensor is changed through another view of it")


class Program:
    """The calls of a trace that lead from the `given` slots to the `wanted` ones."""

    def __init__(self, trace: Trace, given: Sequence[Slot], wanted: Sequence[Slot]) -> None:
        self._given, self._wanted = given, wanted
        self.calls: list[Call] = []
        self._plan: list[tuple[Call, list[Slot], set[Slot]]] = []
        needed = set(wanted)
        for index, call in reversed(list(enumerate(trace.calls))):
            if made := [slot for slot in needed if slot.call == index and slot not in given]:
                last_read_here = set(call.reads) - needed
                needed = needed - set(made) | last_read_here
                self._plan.insert(0, (call, made, last_read_here))
                self.calls.insert(0, call)
        if not needed <= set(given):
            raise Untraceable("a result needs more than it is given")
        self._overwrites = any(call.overwrites for call in self.calls)

    def __call__(self, *given: Tensor) -> list[Tensor]:
        own = map(Tensor.clone, given) if self._overwrites else given
        values = dict(zip(self._given, own, strict=True))
        results: dict[Slot, Tensor] = {}
        for call, made, last_read_here in self._plan:
            if call.overwrites:  # Set aside what is wanted, which may share memory with it.
                ready = [slot for slot in self._wanted if slot in values and slot not in results]
                results |= {slot: values[slot].clone() for slot in ready}
            args, kwargs = _replaced((call.args, call.kwargs), Slot, values.__getitem__)
            with nullcontext() if call.with_grad else torch.no_grad():
                result = call.function(*args, **kwargs)
            parts = [*_parts(result), *(values[slot] for slot in call.overwrites)]
            values |= {slot: parts[slot.place] for slot in made}
            for slot in last_read_here:
                del values[slot]
        return [results.get(slot, values[slot]) for slot in self._wanted]


def _replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Like pytree's `tree_map_only`, which would take longer than a head's own calls."""
    if type(value) in (tuple, list):
        return type(value)([_replaced(each, kind, replace) for each in value])
    if type(value) is dict:
        return {key: _replaced(each, kind, replace) for key, each in value.items()}
    return replace(value) if isinstance(value, kind) else value


def _parts(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else (result,)


def _is_new(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    memory = tensor.untyped_storage().data_ptr()
    return all(each.is_sparse or each.untyped_storage().data_ptr() != memory for each in others)


def _depth(function: Callable[..., Any], tensors: Sequence[Tensor]) -> int:
    """About how many multiply-adds go into each value of the result."""
    name = getattr(function, "__name__", "").strip("_")
    if name in _CONVOLUTIONS:
        return tensors[1].shape[1:].numel()
    return tensors[0].shape[-1] if name in _PRODUCTS else 0
