"""MNIST-1D: which of ten shapes lies somewhere in 40 noisy samples. They come already scaled."""

from torch import nn

CLASSES = [str(digit) for digit in range(10)]


def build_model():
    return nn.Sequential(
        nn.Unflatten(1, (1, 40)),
        nn.Conv1d(1, 24, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv1d(24, 24, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv1d(24, 24, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(24 * 5, len(CLASSES)),
    )
