"""The models that the benchmarks train. Each has ten classes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

CLASSES = 10
VOCABULARY = 2000
TOKENS = 32


def linear() -> nn.Module:
    """A head on 2,048 features."""
    return nn.Linear(2048, CLASSES)


def mlp() -> nn.Module:
    """784-512-256-10: 535,818 parameters."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 512),
        nn.ReLU(),
        nn.Linear(512, 256),
        nn.ReLU(),
        nn.Linear(256, CLASSES),
    )


def small_cnn() -> nn.Module:
    """For 1×28×28 images: 26,010 parameters."""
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
        nn.Linear(32, CLASSES),
    )


def group_norm_cnn() -> nn.Module:
    """Four 3×3 blocks of 32 to 256 channels, for 3×32×32 images: 521,866 parameters."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 128), (128, 256)):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.GroupNorm(8, outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    head = [nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, CLASSES)]
    return nn.Sequential(*layers, *head)


class _Block(nn.Module):
    """Written from plain layers, because Opacus refuses `nn.MultiheadAttention`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        projected = self.project(x).unflatten(2, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class _Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(TOKENS, width)
        self.blocks = nn.Sequential(_Block(width, 4), _Block(width, 4), nn.LayerNorm(width))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(TOKENS, device=tokens.device).repeat(len(tokens), 1)
        return self.head(self.blocks(self.words(tokens) + self.positions(places)).mean(1))


def small_transformer() -> nn.Module:
    """Two blocks of width 128 on 32 tokens: 658,186 parameters."""
    return _Transformer(128)


def table_mlp() -> nn.Module:
    """40 columns through two layers of 64: 7,434 parameters."""
    return nn.Sequential(
        nn.Linear(40, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, CLASSES)
    )


def signal_cnn() -> nn.Module:
    """Three Conv1d layers on 2×256 samples: 9,962 parameters."""
    return nn.Sequential(
        nn.Conv1d(2, 16, 7, padding=3),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Conv1d(16, 32, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Conv1d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(64, CLASSES),
    )


class Recurrent(nn.Module):
    """An LSTM of width 64 on 32 moments of 8 values: 19,594 parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.memory = nn.LSTM(8, 64, batch_first=True)
        self.head = nn.Linear(64, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.memory(x)[0][:, -1])


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.second = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.norms = nn.ModuleList(nn.GroupNorm(8, outputs) for _ in range(2))
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        change = self.norms[1](self.second(self.norms[0](self.first(x)).relu_()))
        change += self.shortcut(x)
        return change.relu_()


class FrozenResNet(nn.Module):
    """A frozen ResNet-10 of half the usual width on 3×64×64 images, under a linear head."""

    def __init__(self) -> None:
        super().__init__()
        stem = nn.Conv2d(3, 32, 7, 2, padding=3), nn.GroupNorm(8, 32), nn.ReLU(), nn.MaxPool2d(2)
        blocks = (_Residual(*widths) for widths in pairwise((32, 32, 64, 128, 256)))
        self.backbone = nn.Sequential(*stem, *blocks).requires_grad_(False)
        self.head = nn.Linear(256, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images).mean((2, 3)))


@dataclass(frozen=True)
class Workload:
    """`steps` make a run of about a second. Only a `standard` model counts in the mean."""

    title: str
    build: Callable[[], nn.Module]
    record_shape: tuple[int, ...]
    steps: int
    batch_size: int = 256
    tokens: bool = False
    standard: bool = True

    def records(self, count: int) -> tuple[Tensor, Tensor]:
        """Random inputs and labels."""
        shape = (count, *self.record_shape)
        inputs = torch.randint(VOCABULARY, shape) if self.tokens else torch.randn(shape)
        return inputs, torch.randint(CLASSES, (count,))


WORKLOADS = {
    "linear": Workload("Linear 2048→10", linear, (2048,), 400),
    "mlp": Workload("MLP, 536k parameters", mlp, (784,), 80),
    "small-cnn": Workload("Small CNN, 26k", small_cnn, (1, 28, 28), 50),
    "group-norm-cnn": Workload("GroupNorm CNN, 522k", group_norm_cnn, (3, 32, 32), 4),
    "transformer": Workload("Transformer, 658k", small_transformer, (TOKENS,), 4, tokens=True),
    "table-mlp": Workload("Table MLP, 7k", table_mlp, (40,), 800, batch_size=64, standard=False),
    "signal-cnn": Workload(
        "Conv1d, 10k", signal_cnn, (2, 256), 10, batch_size=1024, standard=False
    ),
    "lstm": Workload("LSTM, 20k", Recurrent, (32, 8), 20, standard=False),
    "frozen-resnet": Workload(
        "Frozen ResNet-10 and a linear head", FrozenResNet, (3, 64, 64), 12, standard=False
    ),
}
