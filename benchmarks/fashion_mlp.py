"""A recipe for the fleet task: 784-512-256-10, with 535,818 parameters."""

from torch import nn


def build_model():
    hidden = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(256, 10))


def prepare(record):
    return (record.reshape(784) / 255 - 0.286) / 0.353
