"""Clipped steps cannot make up for large numbers, and the budget would go for nothing."""

from contextlib import suppress
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edge_agent.errors import BadInput
from edge_agent.training.feeding import SYNTHETIC_RECORDS, Feeder, evaluating

_LARGE = 30


def scaling_advice(
    model: nn.Module, feeder: Feeder, inputs: Any, targets: NDArray[Any]
) -> str | None:
    records, labels = feeder.batch(inputs, targets)
    if not len(records):
        return None
    advice = []
    if not feeder.whole_inputs and (size := _typical(records)) > _LARGE:
        advice.append(_too_large("inputs", size, "prepare"))
    is_large = not feeder.whole_targets and (size := _typical(labels)) > _LARGE
    if is_large and _loss_is_as_large(model, feeder, size):
        advice.append(_too_large("labels", size, "loss"))
    return " ".join(advice) or None


def _typical(values: Tensor) -> float:
    return float(values.abs().median(0).values.max())


def _loss_is_as_large(model: nn.Module, feeder: Feeder, size: float) -> bool:
    """It is not, where the recipe scales the labels or the model's outputs."""
    inputs, targets = feeder.synthetic(SYNTHETIC_RECORDS)
    with suppress(BadInput), feeder.recipe.blamed("fails"), evaluating(model), torch.no_grad():
        return bool(feeder.recipe.loss(model(inputs), targets.fill_(size)).mean() > size / 2)
    return False


def _too_large(what: str, size: float, function: str) -> str:
    return (
        f"Some {what} are about {size:,.0f}, and little is learned unless they are near 1. "
        f"Scale them by constants in the recipe's {function}()."
    )
