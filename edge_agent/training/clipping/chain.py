"""The shortest way, for a model that is one line of plain layers under cross-entropy.

vmap and autograd cost more than a small model's arithmetic. A chain needs neither, and runs none
of the recipe's code: it is read off a trace once, and its `links` keep records apart themselves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_agent.training.clipping import links
from edge_agent.training.clipping.gradients import Gradients
from edge_agent.training.clipping.links import Layer, Link
from edge_agent.training.clipping.patches import Window
from edge_agent.training.clipping.tracing import Call, Trace, Untraceable

_RISING: dict[Callable[..., Any], Link] = {
    **dict.fromkeys([torch.tanh, Tensor.tanh], links.tanh),
    **dict.fromkeys([torch.sigmoid, Tensor.sigmoid], links.sigmoid),
    **dict.fromkeys([functional.relu, torch.relu, Tensor.relu, Tensor.relu_], links.relu),
}
_RESHAPES = {torch.flatten, torch.reshape, Tensor.flatten, Tensor.reshape, Tensor.view}
# Each with the number of dimensions that it slides along.
_CONVOLUTIONS: dict[object, int] = {functional.conv1d: 1, functional.conv2d: 2}
_MAX_POOLS: dict[object, int] = {functional.max_pool1d: 1, functional.max_pool2d: 2}
_MEAN_POOLS: dict[object, int] = {
    functional.adaptive_avg_pool1d: 1,
    functional.adaptive_avg_pool2d: 2,
}
_MANY_CHANNELS = 64
_PLAIN_LOSS = {"weight": None, "label_smoothing": 0.0, "ignore_index": links.IGNORED_LABEL}


@dataclass(frozen=True)
class Chain:
    """`positions` are those of the trainable parameters, by their ids."""

    links: Sequence[Link | Layer]
    positions: dict[int, int]

    @classmethod
    def of(cls, trace: Trace, model: nn.Module, target: Tensor) -> Chain:
        """From a trace of one record's loss. Raises `Untraceable` for anything but a chain."""
        *calls, loss = trace.calls
        for index, call in enumerate(trace.calls):
            if [slot.call for slot in call.reads] != [index - 1] or call.args[:1] != call.reads:
                raise Untraceable("a call takes something else than the result of the one before")
            taken = trace.tensors[call.reads[0]]
            if not call.with_grad or taken.dtype != torch.float32 or taken.shape[:1] != (1,):
                raise Untraceable("a call takes something else than one record in float32")
        shapes = [trace.tensors[call.reads[0]].shape[1:] for call in trace.calls]
        if not (
            loss.function is functional.cross_entropy
            and [slot.call for slot in trace.outputs] == [len(calls)]
            and all(loss.kwargs[name] == plain for name, plain in _PLAIN_LOSS.items())
            and loss.args[1] is target
            and (target._version, target.dtype, len(shapes[-1])) == (0, torch.int64, 1)
        ):
            raise Untraceable("the loss is not plain cross-entropy")

        found: list[Link | Layer] = []
        for call, before, after in zip(calls, shapes, shapes[1:], strict=False):
            # Pooling gives the same before a rising function, and leaves it fewer values.
            swaps = call.function in _MAX_POOLS and found and found[-1] in _RISING.values()
            at = len(found) - bool(swaps)
            found[at:at] = _links_of(call, before, after)
        return cls(found, _positions(found, model))

    def without_dropout(self) -> Chain:
        return replace(self, links=[x for x in self.links if not isinstance(x, links.Dropout)])

    @torch.inference_mode()
    def gradients(self, inputs: Tensor, labels: Tensor) -> dict[int, Gradients]:
        """As `gradients_in_one_pass`."""
        values, ways_back, multiplied = inputs, [], []
        for link in self.links:
            if isinstance(link, Layer):
                values, rows, back = link(values)
                multiplied.append(rows)
            else:
                values, back = link(values)
            ways_back.append(back)
        backprops = links.cross_entropy_backprops(values, labels)
        found: dict[int, Gradients] = {}
        for link in reversed(self.links):
            if isinstance(link, Layer):
                both = link.gradients(backprops, multiplied.pop())
                for parameter, gradients in zip((link.weight, link.bias), both, strict=True):
                    if (at := self.positions.get(id(parameter))) is not None:
                        found[at] = gradients
                if len(found) == len(self.positions):
                    break
            backprops = ways_back.pop()(backprops)
        return found


def _links_of(call: Call, before: torch.Size, after: torch.Size) -> Sequence[Link | Layer]:
    """`before` and `after` are one record's shapes."""
    options = call.args[1:]
    if call.function in _RISING:
        return [_RISING[call.function]]
    if call.function in _RESHAPES:
        return [links.Reshape(after)] * (before != after)
    if call.function is functional.dropout:
        return [links.Dropout(call.kwargs["p"])] if call.kwargs["training"] else []
    if call.function is functional.linear and len(before) == len(after) == 1:
        return [_linear(*options, **call.kwargs)]
    dims = len(before) - 1
    if _CONVOLUTIONS.get(call.function) == dims:
        return [_convolution(*options, **call.kwargs)]
    if _MAX_POOLS.get(call.function) == dims:
        return _max_pool(dims, *options, **call.kwargs)
    if _MEAN_POOLS.get(call.function) == dims and after[1:].numel() == 1:
        return [links.global_mean]
    raise Untraceable(f"no link does the work of {call.function}")


def _linear(weight: Tensor, bias: Tensor | None = None) -> Layer:
    return Layer(weight, bias)


def _convolution(
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Layer:
    if groups != 1 or isinstance(padding, str):
        raise Untraceable("the convolution has groups, or padding by name")
    window = Window.of(weight.dim() - 2, weight.shape[2:], stride, padding, dilation)
    if weight.shape[1] >= _MANY_CHANNELS and window.stride == (1, 1):
        raise Untraceable("oneDNN is faster for this convolution than its patches are")
    return Layer(weight, bias, window)


def _max_pool(
    dims: int,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    **flags: bool,
) -> list[Link]:
    window = Window.of(dims, kernel_size, stride or kernel_size, padding, dilation)
    if (
        window != Window.of(dims, 2, window.stride, 0, 1)
        or max(window.stride) > 2
        or any(flags.values())
    ):
        raise Untraceable("the pooling is not of plain pairs or squares of four")
    # Within each row first, so that among equal values the same one wins as in torch.
    return [links.LargerOfTwo(dims + 2 + back, window.stride[back]) for back in (-1, -2)[:dims]]


def _positions(found: Sequence[Link | Layer], model: nn.Module) -> dict[int, int]:
    layers = [link for link in found if isinstance(link, Layer)]
    used = [id(each) for link in layers for each in (link.weight, link.bias) if each is not None]
    if len(set(used)) < len(used) or not set(used) <= set(map(id, model.parameters())):
        raise Untraceable("a weight is used twice, or is not one of the model's")
    if any(link.bias is not None and link.bias.shape != link.weight.shape[:1] for link in layers):
        raise Untraceable("a bias is broadcast")
    trained = (id(each) for each in model.parameters() if each.requires_grad)
    return {each: at for at, each in enumerate(trained) if each in used}
