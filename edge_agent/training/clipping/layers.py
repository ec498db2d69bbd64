"""Layers that run on a whole chunk with shared weights, and their per-record gradient formulas.

Each rule takes the arguments of the torch function that it replaces, under the same names. It
returns None for a case that it doesn't cover, which then takes `Tape.own_copy`'s general way.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edge_agent.training.clipping.gradients import Lookups, Outer, Whole, sum_positions
from edge_agent.training.clipping.links import affine, quick_tanh, suits_quick_tanh
from edge_agent.training.clipping.patches import Window, pair
from edge_agent.training.clipping.tape import Tape

Sizes = int | Sequence[int]


def linear(tape: Tape, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not tape.same_for_all(weight, bias) or weight.dim() != 2 or not _is_vector(bias):
        return None
    stacked = tape.unwrap(input)
    rows = stacked.reshape(-1, stacked.shape[-1])
    output = affine(rows, tape.stand_in(weight), tape.stand_in(bias))
    watch_linear(tape, output, rows, weight, bias)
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
    size, gaps = pair(kernels.shape[2:], 2, 1), pair(dilation, dims, 1)
    if padding == "same":
        rows, columns = (gap * (width - 1) for gap, width in zip(gaps, size, strict=True))
        pads = rows // 2, columns // 2
        if rows % 2 or columns % 2:  # torch puts the odd one at the end
            images = functional.pad(images, (0, columns % 2, 0, rows % 2))
    else:
        pads = (0, 0) if isinstance(padding, str) else pair(padding, dims, 0)
    window = Window(size, pair(stride, dims, 1), pads, gaps)
    images, kernels, offsets = (
        _channels_last(images),
        _channels_last(kernels),
        tape.stand_in(bias),
    )
    outputs = len(weight)

    first = not images.requires_grad and window.is_narrow(images.shape[1])
    if tape.trains(weight) and (first or max(window.stride) > 1):
        # The patches are needed anyway. For these layers a matrix product of them is also faster
        # than oneDNN, which must compile its kernels anew for each size of batch.
        patches = window.patches(images)
        flat = functional.linear(patches.flatten(0, 2), kernels.movedim(1, -1).flatten(1), offsets)
        watch_linear(tape, flat, patches, weight, bias)
        output = flat.view(*patches.shape[:3], outputs).movedim(-1, 1)
    else:
        output = torch.conv2d(images, kernels, offsets, window.stride, pads, gaps, groups)

        def of_weight(backprops: Tensor) -> Outer:
            return _outer(backprops.movedim(1, -1), window.patches(images), records, weight.shape)

        def of_bias(backprops: Tensor) -> Whole:
            return sum_positions(backprops.movedim(1, -1), records, outputs)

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
        masks = tape.unwrap(attn_mask)[(slice(None), *[None] * (4 - attn_mask.dim()))]
        attn_mask = masks.expand(-1, len(query), -1, -1, -1).flatten(0, 1)
    queries, keys, values = (tape.unwrap(each).flatten(0, 1) for each in (query, key, value))
    output = functional.scaled_dot_product_attention(
        queries, keys, values, attn_mask, 0.0, *args, **options
    )
    return tape.wrap(torch.unflatten(output, 0, (tape.records, -1)))


def mean(
    tape: Tape, input: Tensor, dim: Sizes | None = None, keepdim: bool = False, **options: Any
) -> Tensor | None:
    """As a sum, whose gradient is a broadcast. A mean's is written out with channels first, and
    every layer before it then mixes two memory layouts."""
    if options or not dim or input.dtype != torch.float32 or 0 in (input.dim(), input.numel()):
        return None
    stacked = tape.unwrap(input)
    dims = [1 + each % input.dim() for each in ([dim] if isinstance(dim, int) else dim)]
    total = stacked.sum(dims, keepdim)
    return tape.wrap(total / (stacked.numel() / total.numel()))


def tanh(tape: Tape, input: Tensor, **options: Any) -> Tensor | None:
    if options or not suits_quick_tanh(input):
        return None
    return tape.wrap(_Tanh.apply(tape.unwrap(input)))


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        ctx.save_for_backward(output := quick_tanh(input))
        return output

    @staticmethod
    def backward(ctx: Any, backprops: Tensor) -> Any:
        return torch.ops.aten.tanh_backward(backprops, *ctx.saved_tensors)


def global_pool(tape: Tape, input: Tensor, output_size: Sizes, *, dims: int) -> Tensor | None:
    if output_size not in (1, (1,) * dims):
        return None
    return mean(tape, input, tuple(range(-dims, 0)), keepdim=True)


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


def watch_linear(
    tape: Tape, output: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    records, shape = tape.records, weight.shape
    tape.watch(
        output,
        (weight, lambda backprops: _outer(backprops, inputs, records, shape)),
        (bias, lambda backprops: sum_positions(backprops, records, shape[0])),
    )


def _outer(backprops: Tensor, inputs: Tensor, records: int, shape: torch.Size) -> Outer:
    by_record = inputs.reshape(records, -1, inputs.shape[-1]).float()
    return Outer(backprops.reshape(records, -1, shape[0]), by_record, shape)


def _channels_last(images: Tensor) -> Tensor:
    # Unlike `contiguous`, this marks a tensor of one channel as channels-last too.
    return images.to(memory_format=torch.channels_last)


def _is_vector(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.dim() == 1
