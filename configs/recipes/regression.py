"""Predicting a number from a CSV table: here, a day's bicycle hires from its weather."""

import torch
from torch import nn

# Naming the columns fixes their order on every platform, and lets a file hold others as well.
COLUMNS = ["temperature", "humidity", "wind"]
LABEL = "hires"
TYPICAL = torch.tensor([15.0, 60.0, 12.0])
SPREAD = torch.tensor([10.0, 20.0, 8.0])
HIRES_PER_UNIT = 1000


def build_model():
    return nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1))


def prepare(record):
    return (record - TYPICAL) / SPREAD


def loss(output, target):
    return (output[:, 0] - target / HIRES_PER_UNIT) ** 2


def metric(output, target):
    """Higher is better, so this is minus the error in hires."""
    return -(output[:, 0] * HIRES_PER_UNIT - target).abs()
