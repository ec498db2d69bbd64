"""Rules, as in `layers`, for normalisation. A weight's gradient is Σ backprop × normalised input.

RMSNorm needs none: torch builds it from operations that vmap handles as fast.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from edge_agent.training.clipping.gradients import Whole, sum_positions
from edge_agent.training.clipping.tape import Tape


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
        stacked, normalized_shape, tape.stand_in(weight), tape.stand_in(bias), eps
    )

    def summed(values: Tensor) -> Whole:
        rows = sum_positions(values, tape.records, math.prod(normalized_shape)).values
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
    count, channels = images.shape[:2]
    if images.device.type == "cpu" and images.is_contiguous(memory_format=torch.channels_last):
        # One image can pass that test with strides that the kernel reads otherwise.
        images = images.to(memory_format=torch.channels_last)
    else:
        images = images.contiguous()  # the kernel below takes no other layouts
    sizes = count, channels, images.shape[2:].numel(), num_groups
    output, mean, inverse_std = torch.native_group_norm(
        images, tape.stand_in(weight), tape.stand_in(bias), *sizes, eps
    )
    mean, inverse_std = (
        statistic.detach().repeat_interleave(channels // num_groups, dim=1)
        for statistic in (mean, inverse_std)
    )
    _watch_channels(tape, output, images, mean, inverse_std, weight, bias)
    return tape.wrap(output.view_as(stacked))


def batch_norm(
    tape: Tape,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    """Only with fixed statistics: those of the chunk would mix its records."""
    if training or running_mean is None or running_var is None:
        return None
    if not tape.same_for_all(running_mean, running_var, weight, bias):
        return None
    stacked = tape.unwrap(input)
    images = stacked.flatten(0, 1)
    output = functional.batch_norm(
        images, running_mean, running_var, tape.stand_in(weight), tape.stand_in(bias), eps=eps
    )
    inverse_std = (running_var.float() + eps).rsqrt()
    _watch_channels(tape, output, images, running_mean, inverse_std, weight, bias)
    return tape.wrap(output.view_as(stacked))


def instance_norm(
    tape: Tape,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if not use_input_stats:
        return batch_norm(tape, input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None:
        return None
    return group_norm(tape, input, input.shape[1], weight, bias, eps)


def _watch_channels(
    tape: Tape,
    output: Tensor,
    images: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> None:
    """For one weight a channel. The statistics are `[channels]` or `[images, channels]`."""
    records, (count, channels) = tape.records, images.shape[:2]

    def by_position(values: Tensor) -> Tensor:
        return values.movedim(1, -1).reshape(count, -1, channels).float()

    def of_weight(backprops: Tensor) -> Whole:
        centred = by_position(images) - mean.float().unsqueeze(-2)
        sums = centred.mul_(by_position(backprops)).sum(1).mul_(inverse_std)
        return sum_positions(sums, records, channels)

    def of_bias(backprops: Tensor) -> Whole:
        return sum_positions(by_position(backprops), records, channels)

    tape.watch(output, (weight, of_weight), (bias, of_bias))
