"""The layers of a chain, each with its own way back, so that a chunk needs no autograd.

A link takes a chunk's values, and gives its output and a function from the gradient at that output
to the gradient at its input. Dimension 0 counts records, and no link computes across it. A link
leaves its input as it is, and its way back may overwrite the gradient that it is given.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edge_agent.training.clipping.gradients import Gradients, Outer, Product, Whole, combine
from edge_agent.training.clipping.patches import Window

Back = Callable[[Tensor], Tensor]
Link = Callable[[Tensor], tuple[Tensor, Back]]

IGNORED_LABEL = -100  # torch's default
_FEW_OUTPUTS = 16
_MANY_INPUTS = 1024
_MANY_VALUES = 256
_MINUS_ONE, _TWO = torch.tensor(-1.0), torch.tensor(2.0)  # a Python number is converted each time
_aten: Any = torch.ops.aten


@dataclass(frozen=True)
class Layer:
    """A linear layer or, with a window, a convolution: the links that have parameters."""

    weight: Tensor
    bias: Tensor | None
    window: Window | None = None

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor, Back]:
        """Also gives what the weight multiplied, which its gradient is made from."""
        if (window := self.window) is None:
            return affine(inputs, self.weight, self.bias), inputs, lambda g: g.mm(self.weight)
        images = inputs if inputs.dim() == 4 else inputs.unsqueeze(2)  # a signal is one row
        patches, shape = window.cut(images), images.shape
        matrix = self.weight.movedim(1, -1).flatten(1)

        def back(backprops: Tensor) -> Tensor:
            folded = window.fold(backprops.movedim(1, -1) @ matrix, shape)
            return folded if self.weight.dim() == 4 else folded.squeeze(2)

        output = functional.linear(patches, matrix, self.bias).movedim(-1, 1)
        return output if inputs.dim() == 4 else output.squeeze(2), patches, back

    def gradients(self, backprops: Tensor, inputs: Tensor) -> tuple[Gradients, Gradients]:
        """Those of the weight and of the bias."""
        if self.window is None:
            return Product(backprops, inputs), Whole(backprops)
        backprops = backprops.movedim(1, -1).flatten(1, -2)
        outer = Outer(backprops, inputs.flatten(1, 2), self.weight.shape)
        return combine([outer]), Whole(backprops.sum(1))


def affine(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`, whose result is never a view."""
    if weight.shape[0] <= _FEW_OUTPUTS and weight.shape[1] >= _MANY_INPUTS and bias is not None:
        # A head on wide features: BLAS is faster with the narrow side as the product's rows.
        return torch.mm(weight, rows.T).T.contiguous() + bias
    return functional.linear(rows, weight, bias)


def quick_tanh(values: Tensor) -> Tensor:
    """As 2σ(2x) − 1, which is within 2e-7 of torch's own and takes less than half as long."""
    output = (values * _TWO).sigmoid_()
    return torch.add(_MINUS_ONE, output, alpha=2, out=output)


def suits_quick_tanh(record: Tensor) -> bool:
    """Judged on one record. A choice by the chunk would let one record change all the others."""
    return record.is_cpu and record.dtype == torch.float32 and record.numel() >= _MANY_VALUES


def tanh(values: Tensor) -> tuple[Tensor, Back]:
    output = quick_tanh(values) if suits_quick_tanh(values[0]) else values.tanh()
    return output, lambda g: _aten.tanh_backward.grad_input(g, output, grad_input=g)


def sigmoid(values: Tensor) -> tuple[Tensor, Back]:
    output = values.sigmoid()
    return output, lambda g: _aten.sigmoid_backward.grad_input(g, output, grad_input=g)


def relu(values: Tensor) -> tuple[Tensor, Back]:
    output = values.relu()
    return output, lambda g: _aten.threshold_backward.grad_input(g, output, 0, grad_input=g)


def global_mean(values: Tensor) -> tuple[Tensor, Back]:
    """Of each channel."""
    output = values.mean(tuple(range(2, values.dim())), keepdim=True)
    count = values.shape[2:].numel()
    return output, lambda g: torch.empty_like(values).copy_(g / count)


@dataclass(frozen=True)
class Dropout:
    share: float

    def __call__(self, values: Tensor) -> tuple[Tensor, Back]:
        factors = functional.dropout(torch.ones_like(values), self.share, inplace=True)
        return values * factors, lambda g: g.mul_(factors)


@dataclass(frozen=True)
class Reshape:
    """To `shape` for each record."""

    shape: torch.Size

    def __call__(self, values: Tensor) -> tuple[Tensor, Back]:
        before = values.shape

        def back(backprops: Tensor) -> Tensor:
            if values.is_contiguous():
                return backprops.reshape(before)
            return torch.empty_like(values).copy_(backprops.reshape(before))  # keeps channels last

        return values.reshape(before[0], *self.shape), back


@dataclass(frozen=True)
class LargerOfTwo:
    """Max-pooling of width 2 along one dimension, in a fraction of the time that torch's takes.

    As there, the first of two equal values gets the gradient.
    """

    dim: int
    stride: int

    def __call__(self, values: Tensor) -> tuple[Tensor, Back]:
        dim, stride = self.dim, self.stride
        end = values.shape[dim] - 1 - (values.shape[dim] - 2) % stride
        firsts, seconds = ((*[slice(None)] * dim, slice(at, end + at, stride)) for at in (0, 1))
        first, second = values[firsts], values[seconds]
        output = torch.maximum(first, second)

        def back(backprops: Tensor) -> Tensor:
            second_wins = torch.gt(second, first, out=torch.empty_like(output))
            spread = torch.empty_like(values)
            torch.addcmul(backprops, backprops, second_wins, value=-1, out=spread[firsts])
            spread.narrow(dim, end, spread.shape[dim] - end).zero_()
            if stride == 1:
                spread[seconds].addcmul_(backprops, second_wins)
            else:
                torch.mul(backprops, second_wins, out=spread[seconds])
            return spread

        return output, back


def cross_entropy_backprops(scores: Tensor, labels: Tensor) -> Tensor:
    """NaN for a label that is no class, where torch would fail the whole chunk."""
    known = labels.clamp(0, scores.shape[1] - 1)
    own = known.unsqueeze(1)
    backprops = scores.softmax(1).scatter_add_(1, own, scores.new_full(own.shape, -1))
    if not (labels.is_cpu and torch.equal(known, labels)):  # Asking would make a GPU wait.
        backprops.masked_fill_((known != labels).unsqueeze(1), torch.nan)
        backprops.masked_fill_((labels == IGNORED_LABEL).unsqueeze(1), 0)
    return backprops
