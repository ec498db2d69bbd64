"""The demo's recipe: a small network for 8×8 handwritten digits."""

from torch import Tensor, nn

CLASSES = [str(digit) for digit in range(10)]


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))


def prepare(record: Tensor) -> Tensor:
    return record / 8 - 0.6
