"""Layers that run on a whole chunk with shared weights, and their per-record gradient formulas.

Each rule takes the arguments of the torch function that it replaces, under the same names. It
returns None for a case that it doesn't cover, which then takes `Tape.own_copy`'s general way.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edge_agent.training.clipping.gradients import Lookups, Outer, Whole
from edge_agent.training.clipping.tape import Tape

Sizes = int | Sequence[int]


def linear(tape: Tape, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not tape.same_for_all(weight, bias) or weight.dim() != 2 or not _is_vector(bias):
        return None
    records, (outputs, inputs) = tape.records, weight.shape
    stacked = tape.unwrap(input)
    rows = stacked.reshape(-1, stacked.shape[-1])
    output = functional.linear(rows, tape.stand_in(weight), _stand_in(tape, bias))

    def of_weight(backprops: Tensor) -> Outer:
        by_record = rows.float().reshape(records, -1, inputs)
        return Outer(backprops.reshape(records, -1, outputs), by_record, weight.shape)

    tape.watch(output, (weight, of_weight), (bias, lambda g: _sum_positions(g, records, outputs)))
    return tape.wrap(output.view(*stacked.shape[:-1], outputs))


def convolution(
    tape: Tape,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor | None:
    """Conv1d and Conv2d, both as a 2-d convolution with channels last in memory."""
    if not tape.same_for_all(weight, bias) or (groups != 1 and tape.trains(weight)):
        return None
    records, dims = tape.records, weight.dim() - 2
    stacked = tape.unwrap(input)
    images = stacked.flatten(0, -dims - 2)
    kernels = tape.stand_in(weight)
    if dims == 1:
        images, kernels = images.unsqueeze(2), kernels.unsqueeze(2)
    size, strides, dilations = kernels.shape[2:], _pair(stride, dims, 1), _pair(dilation, dims, 1)
    if padding == "same":
        rows, columns = (gap * (width - 1) for gap, width in zip(dilations, size, strict=True))
        pads = rows // 2, columns // 2
        if rows % 2 or columns % 2:  # torch puts the odd one at the end
            images = functional.pad(images, (0, columns % 2, 0, rows % 2))
    else:
        pads = (0, 0) if isinstance(padding, str) else _pair(padding, dims, 0)
    images, kernels = _channels_last(images), _channels_last(kernels)
    output = torch.conv2d(images, kernels, _stand_in(tape, bias), strides, pads, dilations, groups)
    outputs = output.shape[1]

    def of_weight(backprops: Tensor) -> Outer:
        patches = _patches(images.float(), size, strides, pads, dilations)
        by_position = backprops.movedim(1, -1).reshape(records, -1, outputs)
        return Outer(by_position, patches.reshape(*by_position.shape[:2], -1), weight.shape)

    def of_bias(backprops: Tensor) -> Whole:
        return _sum_positions(backprops.movedim(1, -1), records, outputs)

    tape.watch(output, (weight, of_weight), (bias, of_bias))
    if dims == 1:
        output = output.squeeze(2)
    return tape.wrap(torch.unflatten(output, 0, stacked.shape[: -dims - 1]))


def embedding(
    tape: Tape,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    if max_norm is not None or scale_grad_by_freq or not tape.same_for_all(weight):
        if padding_idx is not None or scale_grad_by_freq:
            # vmap would stack the records' tables, and apply these options to the stack.
            raise NotImplementedError("this embedding's options apply to one record at a time")
        return None
    stacked = tape.unwrap(input)
    indices = stacked.reshape(tape.records, -1).long()
    output = functional.embedding(indices.flatten(), tape.stand_in(weight))

    def of_weight(backprops: Tensor) -> Lookups:
        backprops = backprops.reshape(*indices.shape, -1)
        if padding_idx is not None:
            is_padding = indices == padding_idx % len(weight)
            backprops = backprops.masked_fill(is_padding.unsqueeze(2), 0)
        return Lookups(backprops, indices, weight.shape)

    tape.watch(output, (weight, of_weight))
    return tape.wrap(output.view(*stacked.shape, -1))


def _patches(
    images: Tensor,
    size: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    """A view of what each output position saw: `[images, rows, columns, *size, channels]`."""
    windows = images.movedim(1, -1)
    if any(pads):
        windows = functional.pad(windows, (0, 0, pads[1], pads[1], pads[0], pads[0]))
    for dim in (0, 1):
        span = dilations[dim] * (size[dim] - 1) + 1
        windows = windows.unfold(dim + 1, span, strides[dim])[..., :: dilations[dim]]
    return windows.movedim(3, -1)


def _channels_last(images: Tensor) -> Tensor:
    # Unlike `contiguous`, this marks a tensor of one channel as channels-last too.
    return images.to(memory_format=torch.channels_last)


def _pair(sizes: Sizes, dims: int, for_rows: int) -> tuple[int, int]:
    """A setting of a 1-d or 2-d convolution, as that of a 2-d one."""
    given = [sizes] if isinstance(sizes, int) else sizes
    return (for_rows if dims == 1 else given[0]), given[-1]


def _sum_positions(values: Tensor, records: int, width: int) -> Whole:
    values = values.reshape(records, -1, width)
    return Whole(values[:, 0] if values.shape[1] == 1 else values.sum(1))


def _stand_in(tape: Tape, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tape.stand_in(tensor)


def _is_vector(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.dim() == 1


def layer_norm(
    tape: Tape,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if not tape.same_for_all(weight, bias):
        return None
    stacked = tape.unwrap(input)
    output, mean, inverse_std = torch.native_layer_norm(
        stacked, normalized_shape, _stand_in(tape, weight), _stand_in(tape, bias), eps
    )

    def summed(values: Tensor) -> Whole:
        rows = _sum_positions(values, tape.records, math.prod(normalized_shape)).values
        return Whole(rows.reshape(-1, *normalized_shape))

    def of_weight(backprops: Tensor) -> Whole:
        return summed((stacked.float() - mean.float()).mul_(inverse_std).mul_(backprops))

    tape.watch(output, (weight, of_weight), (bias, summed))
    return tape.wrap(output)


def group_norm(
    tape: Tape,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if not tape.same_for_all(weight, bias):
        return None
    stacked = tape.unwrap(input)
    images = stacked.flatten(0, 1)
    output = torch.group_norm(
        images, num_groups, _stand_in(tape, weight), _stand_in(tape, bias), eps
    )

    def summed(values: Tensor) -> Whole:
        return _sum_positions(values.movedim(1, -1), tape.records, images.shape[1])

    def of_weight(backprops: Tensor) -> Whole:
        return summed(torch.group_norm(images.float(), num_groups, eps=eps).mul_(backprops))

    tape.watch(output, (weight, of_weight), (bias, summed))
    return tape.wrap(output.view_as(stacked))


RULES: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    functional.linear: linear,
    functional.conv1d: convolution,
    functional.conv2d: convolution,
    functional.embedding: embedding,
    functional.layer_norm: layer_norm,
    functional.group_norm: group_norm,
}
