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
from edge_agent.training.clipping.patches import Window
from edge_agent.training.clipping.tape import Tape

Sizes = int | Sequence[int]


def linear(tape: Tape, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not tape.same_for_all(weight, bias) or weight.dim() != 2 or not _is_vector(bias):
        return None
    stacked = tape.unwrap(input)
    rows = stacked.reshape(-1, stacked.shape[-1])
    output = functional.linear(rows, tape.stand_in(weight), _stand_in(tape, bias))
    _watch_linear(tape, output, rows, weight, bias)
    return tape.wrap(output.view(*stacked.shape[:-1], -1))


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
    size, gaps = _pair(kernels.shape[2:], 2, 1), _pair(dilation, dims, 1)
    if padding == "same":
        rows, columns = (gap * (width - 1) for gap, width in zip(gaps, size, strict=True))
        pads = rows // 2, columns // 2
        if rows % 2 or columns % 2:  # torch puts the odd one at the end
            images = functional.pad(images, (0, columns % 2, 0, rows % 2))
    else:
        pads = (0, 0) if isinstance(padding, str) else _pair(padding, dims, 0)
    window = Window(size, _pair(stride, dims, 1), pads, gaps)
    images, kernels, offsets = (
        _channels_last(images),
        _channels_last(kernels),
        _stand_in(tape, bias),
    )
    outputs = len(weight)

    if tape.trains(weight) and not images.requires_grad and window.is_narrow(images.shape[1]):
        # A first layer needs its patches anyway, and a matrix product of them is the faster way.
        patches = window.patches(images)
        flat = functional.linear(patches.flatten(0, 2), kernels.movedim(1, -1).flatten(1), offsets)
        _watch_linear(tape, flat, patches, weight, bias)
        output = flat.view(*patches.shape[:3], outputs).movedim(-1, 1)
    else:
        output = torch.conv2d(images, kernels, offsets, window.stride, pads, gaps, groups)

        def of_weight(backprops: Tensor) -> Outer:
            return _outer(backprops.movedim(1, -1), window.patches(images), records, weight.shape)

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


def attention(
    tape: Tape,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **options: Any,
) -> Tensor | None:
    """Has no parameters, but vmap would run it in a loop over the records."""
    if dropout_p or query.dim() != 4 or not query.shape[:1] == key.shape[:-3] == value.shape[:-3]:
        return None
    if attn_mask is not None:
        masks = tape.unwrap(tape.own_copy(attn_mask)[(None,) * (4 - attn_mask.dim())])
        attn_mask = masks.expand(-1, len(query), -1, -1, -1).flatten(0, 1)
    queries, keys, values = (tape.unwrap(each).flatten(0, 1) for each in (query, key, value))
    output = functional.scaled_dot_product_attention(
        queries, keys, values, attn_mask, 0.0, *args, **options
    )
    return tape.wrap(torch.unflatten(output, 0, (tape.records, -1)))


def cross_entropy(
    tape: Tape, input: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any
) -> Tensor | None:
    """Has no parameters, but vmap would break it into many steps written in Python."""
    reduces = options["reduction"] != "none" or {options["size_average"], options["reduce"]} != {
        None
    }
    if reduces or input.dim() < 2 or not tape.same_for_all(weight) or tape.trains(weight):
        return None
    scores, labels = tape.unwrap(input), tape.unwrap(target)
    losses = functional.cross_entropy(scores.flatten(0, 1), labels.flatten(0, 1), weight, **options)
    return tape.wrap(torch.unflatten(losses, 0, scores.shape[:2]))


RULES: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    functional.linear: linear,
    functional.conv1d: convolution,
    functional.conv2d: convolution,
    functional.embedding: embedding,
    functional.layer_norm: layer_norm,
    functional.group_norm: group_norm,
    functional.scaled_dot_product_attention: attention,
    functional.cross_entropy: cross_entropy,
}


def _watch_linear(
    tape: Tape, output: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    records, shape = tape.records, weight.shape
    tape.watch(
        output,
        (weight, lambda backprops: _outer(backprops, inputs, records, shape)),
        (bias, lambda backprops: _sum_positions(backprops, records, shape[0])),
    )


def _outer(backprops: Tensor, inputs: Tensor, records: int, shape: torch.Size) -> Outer:
    by_record = inputs.reshape(records, -1, inputs.shape[-1]).float()
    return Outer(backprops.reshape(records, -1, shape[0]), by_record, shape)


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
