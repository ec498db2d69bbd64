"""A diamond's cut, from nine other columns of its row in a table."""

import torch
from torch import nn

CLASSES = ["Fair", "Good", "Very Good", "Premium", "Ideal"]
LABEL = "cut"
COLUMNS = ["carat", "color", "clarity", "depth", "table", "price", "x", "y", "z"]
# Round figures, as a jeweller would give them.
TYPICAL = torch.tensor([0.8, 3, 3, 62, 57, 4000, 6, 6, 3.5])
SPREAD = torch.tensor([0.5, 2, 2, 1.5, 2, 4000, 1, 1, 0.7])


def build_model():
    return nn.Sequential(
        nn.Linear(9, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, len(CLASSES))
    )


def prepare(record):
    return (record - TYPICAL) / SPREAD
