"""The network of fashion.py, with first weights that suit private training.

Noise is the same for every weight, so whatever need not be learned is a gain. The first layer
starts as smooth edge and texture filters, made by formula and from no data.
"""

import math
from itertools import product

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


def cosine_filters(count, side):
    """The lowest frequencies under a smooth window. Images are faint in high ones: amplify."""
    angles = math.pi * (torch.arange(side) + 0.5) / side
    window = torch.outer(angles.sin(), angles.sin()) ** 2
    filters = []
    for down, across in sorted(product(range(side), repeat=2), key=lambda f: math.hypot(*f))[
        :count
    ]:
        wave = window * torch.outer((down * angles).cos(), (across * angles).cos())
        if down or across:
            wave -= window * wave.sum() / window.sum()
        filters.append(0.86 * (1 + math.hypot(down, across)) ** 1.5 * wave / wave.norm())
    return torch.stack(filters).unsqueeze(1)


@torch.no_grad()
def build_model():
    first, second = nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Conv2d(16, 32, 4, stride=2)
    hidden, last = nn.Linear(512, 32), nn.Linear(32, 10)
    first.weight.copy_(cosine_filters(16, 8))
    for layer, gain in ((second, 1.5), (hidden, 0.7), (last, 3.0)):
        nn.init.orthogonal_(layer.weight, gain)
    for layer in (first, second, hidden, last):
        nn.init.zeros_(layer.bias)
    pooled = [[layer, nn.Tanh(), nn.MaxPool2d(2, stride=1)] for layer in (first, second)]
    return nn.Sequential(*pooled[0], *pooled[1], nn.Flatten(), hidden, nn.Tanh(), last)


def prepare(record):
    # Image files arrive scaled from 0 to 1; arrays arrive as they were saved.
    brightness = record / 255 if record.dtype == torch.uint8 else record
    # Small inputs leave the first layer's gradient little of the clipping norm.
    return brightness.reshape(1, 28, 28) - 0.286
