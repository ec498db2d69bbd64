"""Handwritten digits, as 64 ink counts from 0 to 16 (scikit-learn's `load_digits`)."""

from torch import nn

CLASSES = [str(digit) for digit in range(10)]


def build_model():
    return nn.Linear(64, 10)


def prepare(record):
    # Constants only. A mean measured on this platform's records would leak them.
    return record.flatten() / 16 - 0.3
