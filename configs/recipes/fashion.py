"""Fashion-MNIST: 28×28 grey pictures of clothes, as arrays from 0 to 255 or as image files."""

import torch
from torch import nn

CLASSES = [
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
]


def build_model():
    # Tanh keeps activations bounded, so clipping loses less than it does with ReLU.
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=2, padding=2),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        nn.Flatten(),
        nn.Linear(512, 32),
        nn.Tanh(),
        nn.Linear(32, 10),
    )


def prepare(record):
    # Image files arrive scaled from 0 to 1; arrays arrive as they were saved.
    brightness = record / 255 if record.dtype == torch.uint8 else record
    # The data set's published mean and spread, not this platform's.
    return (brightness.reshape(1, 28, 28) - 0.286) / 0.353
