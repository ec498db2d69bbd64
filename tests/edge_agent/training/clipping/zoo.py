"""Models that are known to trip per-record gradients, and an independent reference for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from edge_agent.training.clipping import choose_clipper
from edge_agent.training.gpu.placing import best_device, place

DEVICE = best_device()

cross_entropy = partial(F.cross_entropy, reduction="none")


class Net(nn.Module):
    """A model made of a function and the named layers or parameters that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


@dataclass
class Case:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...] = (6,)
    loss: Callable = cross_entropy
    tokens: bool = False
    dtype: torch.dtype = torch.float32

    def batch(self, count):
        shape = (count, *self.shape)
        x = torch.randint(7, shape) if self.tokens else torch.randn(shape, dtype=self.dtype)
        return x.to(DEVICE), torch.arange(count, device=DEVICE) % 3

    def prepare(self):
        torch.manual_seed(0)
        place(model := self.build())
        if any(nn.parameter.is_lazy(p) for p in model.parameters()):
            model.eval()(self.batch(2)[0].to(torch.int64 if self.tokens else torch.float32))
        with torch.no_grad():
            for parameter in model.parameters():  # move norm layers off ones and zeros
                parameter.add_(0.1 * torch.randn_like(parameter))
        model.to(self.dtype)
        return model, choose_clipper(model, self.loss, *self.batch(5))


def reference(model, loss, inputs, targets, clip_norm):
    """The clipped sum by the definition: plain autograd, one record at a time."""
    parameters = [p for _, p in model.named_parameters() if p.requires_grad]
    total = torch.zeros(sum(p.numel() for p in parameters), dtype=torch.float64, device=DEVICE)
    for x, y in zip(inputs, targets, strict=True):
        value = loss(model(x[None].clone()), y[None]).sum()
        parts = torch.autograd.grad(value, parameters, materialize_grads=True)
        gradient = torch.cat([part.to_dense().double().flatten() for part in parts])
        total += gradient * (clip_norm / gradient.norm()).clamp(max=1)
    return total.float()


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def headed(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(3))


def conv1d(*args, **options):
    return Case(lambda: headed(nn.Conv1d(4, 6, *args, **options), nn.Tanh()), (4, 11))


def conv2d(*args, **options):
    return Case(lambda: headed(nn.Conv2d(4, 6, *args, **options), nn.Tanh()), (4, 7, 8))


def after_conv(make):
    return Case(lambda: headed(nn.Conv2d(2, 4, 3), make(), nn.ReLU(inplace=True)), (2, 6, 7))


def after_linear(make):
    return Case(lambda: headed(nn.Linear(6, 8), make(), nn.ReLU(inplace=True)), (4, 6))


def embedding(**options):
    return Case(lambda: headed(nn.Embedding(7, 5, **options)), (9,), tokens=True)


def square(function, shape=(6,), **parts):
    """A model with the square layers `a` and `b`."""
    return Case(lambda: headed(Net(function, a=nn.Linear(6, 6), b=nn.Linear(6, 6), **parts)), shape)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def frozen(model, *names):
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return model


def tied_layers():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    return headed(first, nn.Tanh(), second)


def with_statistics(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


def cnn():
    return headed(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2))


def encoder(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)


def recurrent(kind, **options):
    def build():
        return headed(Net(lambda m, x: m.a(x)[0], a=kind(6, 4, batch_first=True, **options)))

    return Case(build, (5, 6))


def packed(model, x):
    sequences = nn.utils.rnn.pack_padded_sequence(x, [2] * len(x), batch_first=True)
    return model.a(sequences)[1][0][0]


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


CLASS_WEIGHTS = torch.tensor([1.0, 30.0, 0.2], device=DEVICE)


def written_out(model, x):
    x = F.max_pool2d(F.relu(model.a(x), inplace=True), 2)
    return model.b(torch.sigmoid(x).view(x.size(0), -1))


def pooled(*args, shape=(2, 8, 9), activation=nn.ReLU):
    return Case(lambda: headed(nn.Conv2d(2, 4, 3), activation(), nn.MaxPool2d(*args)), shape)


def two_convolutions(*args, **options):
    def build():
        first = nn.Conv2d(1, 8, 4, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)
        return headed(*first, nn.Conv2d(8, 5, *args, **options), nn.Tanh())

    return Case(build, (1, 17, 16))


CHAINS = {
    "chain, written out": Case(
        lambda: Net(written_out, a=nn.Conv2d(2, 4, 3, bias=False), b=nn.Linear(36, 3)), (2, 8, 9)
    ),
    "chain, wide": Case(lambda: headed(nn.Linear(6, 1200), nn.Tanh())),
    "chain, in place first": Case(lambda: headed(nn.ReLU(inplace=True))),
    "chain, no dropout": Case(lambda: headed(nn.Linear(6, 6), nn.Dropout(0))),
    "chain, frozen first": Case(lambda: frozen(mlp(), "0.weight", "0.bias")),
    "chain, pool": pooled(2),
    "chain, pool, overlapping": pooled(2, 1, activation=nn.Sigmoid),
    "chain, pool, uneven": pooled((2, 2), (1, 2), activation=nn.Identity),
    "chain, pool, one square": pooled(2, shape=(2, 4, 4)),
    "chain, signal": Case(
        lambda: headed(
            nn.Conv1d(4, 8, 5, padding=2),
            nn.ReLU(),
            nn.MaxPool1d(2),
            nn.Conv1d(8, 3, 3, 2, 1),
            nn.MaxPool1d(2, 1),
            nn.Conv1d(3, 4, 2, dilation=2),
            nn.Tanh(),
            nn.AdaptiveAvgPool1d(1),
        ),
        (4, 27),
    ),
    "chain, global mean": after_conv(lambda: nn.AdaptiveAvgPool2d((1, 1))),
    "chain, strided": two_convolutions(4, stride=2),
    "chain, gaps": two_convolutions(2, stride=3, padding=1),
    "chain, dilated": two_convolutions((3, 2), padding=(2, 1), dilation=(1, 2)),
    "chain, one position": two_convolutions(8),
}

ONE_PASS = CHAINS | {
    "mlp": Case(mlp),
    "wide head": Case(lambda: nn.Sequential(nn.Linear(1024, 3), nn.ELU(inplace=True)), (1024,)),
    "cnn": Case(cnn, (2, 8, 8)),
    "loss [B,1]": Case(mlp, loss=lambda out, y: cross_entropy(out, y)[:, None]),
    "loss [B,k]": Case(mlp, loss=lambda out, y: (out - y[:, None]) ** 2),
    "loss mean": Case(mlp, loss=F.cross_entropy),
    "loss sum": Case(mlp, loss=partial(F.cross_entropy, weight=CLASS_WEIGHTS, reduction="sum")),
    "class weights": Case(mlp, loss=partial(cross_entropy, weight=CLASS_WEIGHTS)),
    "label smoothing": Case(mlp, loss=partial(cross_entropy, label_smoothing=0.1)),
    "soft labels": Case(
        mlp, loss=lambda out, y: cross_entropy(out, torch.eye(3, device=DEVICE)[y] * 0.7 + 0.1)
    ),
    "dict output": Case(
        lambda: Net(lambda m, x: {"scores": m.a(x)}, a=mlp()),
        loss=lambda out, y: cross_entropy(out["scores"], y),
    ),
    "weight via F.linear": square(lambda m, x: F.linear(m.a(x).tanh(), m.a.weight)),
    "weight transposed": square(lambda m, x: m.a(x).tanh() @ m.a.weight),
    "weights concatenated": square(lambda m, x: F.linear(x, torch.cat([m.a.weight, m.b.weight]))),
    "weight read without grad": square(
        lambda m, x: torch.no_grad()(lambda: m.a.weight.sum())() * (x @ m.a.weight)
    ),
    "tied layers": Case(tied_layers),
    "layer used twice": square(lambda m, x: m.a(m.a(x).tanh())),
    "unused layer": square(lambda m, x: m.a(x)),
    "unused output": square(lambda m, x: (m.b(x), m.a(x))[1]),
    "in-place relu": square(lambda m, x: m.b(m.a(x).relu_()).relu_(), (4, 6)),
    "in-place residual": square(lambda m, x: m.a(x).add_(m.b(x))),
    "in-place input": square(lambda m, x: m.a(x.mul_(2))),
    "sequence": square(lambda m, x: m.a(x), (20, 6)),
    "sequence, ghost": Case(lambda: headed(nn.Linear(40, 40)), (3, 40)),
    "batch in dim 1": square(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), (5, 6)),
    "batch folded": square(lambda m, x: m.a(x.reshape(-1, 6)).view(len(x), -1), (5, 6)),
    "constant input": square(lambda m, x: m.a(x) * m.b(x.new_ones(6))),
    "bare parameter": square(lambda m, x: m.a(x) * m.gain, gain=nn.Parameter(torch.tensor(2.0))),
    "frozen": Case(lambda: frozen(mlp(), "0.weight", "2.bias")),
    "frozen backbone": Case(lambda: frozen(cnn(), "0.weight", "0.bias", "1.weight"), (2, 8, 8)),
    "weight norm": Case(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3))),
    "prelu": after_linear(nn.PReLU),
    "conv1d": conv1d(3, stride=2, padding=2, dilation=2),
    "conv1d same": conv1d(4, padding="same"),
    "conv1d circular": conv1d(3, padding=1, padding_mode="circular"),
    "conv1d groups": conv1d(3, groups=2),
    "conv2d": conv2d((3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), bias=False),
    "conv2d same": conv2d((2, 3), padding="same"),
    "conv2d valid": conv2d(1, padding="valid"),
    "conv2d circular": conv2d(3, padding=1, padding_mode="circular"),
    "conv2d reflect": conv2d(3, padding=1, padding_mode="reflect"),
    "conv2d groups": conv2d(3, groups=2),
    "conv2d ghost": Case(lambda: headed(nn.Conv2d(8, 16, 3)), (8, 4, 4)),
    "conv2d wide": Case(
        lambda: headed(nn.Conv2d(16, 2, 3, stride=2, padding=2, dilation=2)), (16, 9, 8)
    ),
    "conv1d wide": Case(lambda: headed(nn.Conv1d(16, 2, 3, padding=1)), (16, 9)),
    "conv2d one channel": Case(lambda: headed(nn.Conv2d(1, 1, 3), nn.Conv2d(1, 4, 2)), (1, 6, 6)),
    "conv2d twice": after_conv(lambda: Net(lambda m, x: m.a(m.a(x)), a=nn.Conv2d(4, 4, 2))),
    "conv2d then view": after_conv(lambda: Net(lambda m, x: x.view(x.size(0), -1))),
    "conv2d on frames": Case(
        lambda: headed(Net(lambda m, x: m.a(x.flatten(0, 1)).view(len(x), -1), a=cnn()[:2])),
        (3, 2, 5, 5),
    ),
    "conv2d channels-last weights": after_conv(
        lambda: nn.Conv2d(4, 4, 2).to(memory_format=torch.channels_last)
    ),
    "conv3d": Case(lambda: headed(nn.Conv3d(2, 3, 2)), (2, 3, 4, 4)),
    "conv transposed": after_conv(lambda: nn.ConvTranspose2d(4, 2, 2)),
    "strided, later": after_conv(lambda: nn.Conv2d(4, 3, 3, stride=2, padding=1)),
    "strided, uneven": after_conv(lambda: nn.Conv2d(4, 3, (2, 4), stride=(3, 1), padding=(0, 2))),
    "strided, dilated": after_conv(lambda: nn.Conv2d(4, 3, 2, stride=2, dilation=2)),
    "strided, 1×1": after_conv(lambda: nn.Conv2d(4, 3, 1, stride=2)),
    "strided, 1d": Case(lambda: headed(nn.Conv1d(4, 9, 3), nn.Conv1d(9, 2, 5, 3, 2)), (4, 15)),
    "tanh, wide": Case(lambda: headed(nn.Conv2d(2, 8, 3), nn.Tanh()), (2, 9, 9)),
    "global pool 1d": Case(lambda: headed(nn.Conv1d(4, 6, 3), nn.AdaptiveAvgPool1d(1)), (4, 11)),
    "means": square(
        lambda m, x: m.a(x).mean(1) + torch.mean(m.b(x), (-2, 2), True)[:, 0] * m.a.weight.mean(0),
        (4, 6),
    ),
    "max pool": after_conv(lambda: nn.MaxPool2d(3, 2, padding=1, ceil_mode=True)),
    "max pool 1d": Case(lambda: headed(nn.Conv1d(4, 6, 3), nn.MaxPool1d(2)), (4, 11)),
    "average pool": after_conv(lambda: nn.AdaptiveAvgPool2d(2)),
    "group norm": after_conv(lambda: nn.GroupNorm(2, 4)),
    "group norm, plain": after_conv(lambda: nn.GroupNorm(2, 4, affine=False)),
    "group norm, first": Case(lambda: headed(nn.GroupNorm(2, 6))),
    "group norm 1d": Case(lambda: headed(nn.Conv1d(4, 6, 3), nn.GroupNorm(2, 6)), (4, 11)),
    "layer norm": after_linear(lambda: nn.LayerNorm(8)),
    "layer norm 3d": after_conv(lambda: nn.LayerNorm((4, 4, 5), bias=False)),
    "rms norm": after_linear(lambda: nn.RMSNorm(8)),
    "instance norm": after_conv(lambda: nn.InstanceNorm2d(4, affine=True)),
    "instance norm, tracked": after_conv(
        lambda: with_statistics(nn.InstanceNorm2d(4, affine=True, track_running_stats=True))
    ),
    "batch norm": after_conv(lambda: with_statistics(nn.BatchNorm2d(4))),
    "batch norm 1d": Case(lambda: headed(nn.Linear(6, 4), with_statistics(nn.BatchNorm1d(4)))),
    "batch norm, plain": after_conv(lambda: with_statistics(nn.BatchNorm2d(4, affine=False))),
    "batch norm, frozen": after_conv(lambda: nn.BatchNorm2d(4).requires_grad_(False)),
    "embedding": embedding(),
    "embedding padded": embedding(padding_idx=2),
    "embedding sparse": embedding(sparse=True),
    "embedding tied": Case(
        lambda: headed(Net(lambda m, x: F.linear(m.a(x), m.a.weight), a=nn.Embedding(7, 5, 0))),
        (9,),
        tokens=True,
    ),
    "transformer": Case(lambda: headed(encoder(dropout=0.0)), (5, 8)),
    "cross attention": Case(
        lambda: headed(
            Net(
                lambda m, x: m.a(x[:, :2], x, x)[0], a=nn.MultiheadAttention(8, 2, batch_first=True)
            )
        ),
        (5, 8),
    ),
    "causal attention": square(
        lambda m, x: F.scaled_dot_product_attention(m.a(x), m.b(x), x, is_causal=True), (2, 4, 6)
    ),
    "masked attention": square(
        lambda m, x: F.scaled_dot_product_attention(m.a(x), m.b(x), x, x[..., :4]), (2, 4, 6)
    ),
    "lstm": recurrent(nn.LSTM),
    "lstm, deep, both ways": recurrent(nn.LSTM, num_layers=2, bidirectional=True),
    "lstm, input frozen": Case(
        lambda: frozen(recurrent(nn.LSTM, bias=False).build(), "0.a.weight_ih_l0"), (5, 6)
    ),
    "gru": recurrent(nn.GRU),
    "gru, deep, both ways": recurrent(nn.GRU, num_layers=2, bidirectional=True, bias=False),
    "gru, time first, learned start": square(
        lambda m, x: m.c(x.transpose(0, 1), m.start.expand(2, len(x), 4))[1].transpose(0, 1),
        (5, 6),
        c=nn.GRU(6, 4, 2),
        start=nn.Parameter(torch.ones(2, 1, 4)),
    ),
    "lstm, records of several sequences": square(
        lambda m, x: m.c(x.flatten(0, 1))[1][1][-1].view(len(x), -1),
        (2, 5, 6),
        c=nn.LSTM(6, 4, batch_first=True),
    ),
    "gru, dropout in eval mode": square(
        lambda m, x: m.c.eval()(x)[0], (5, 6), c=nn.GRU(6, 4, 2, batch_first=True, dropout=0.5)
    ),
    "rnn": recurrent(nn.RNN),
    "rnn, relu": recurrent(nn.RNN, nonlinearity="relu"),
    "bfloat16 conv": Case(lambda: cnn()[:2].extend(headed()), (2, 8, 8), dtype=torch.bfloat16),
    "float64": Case(cnn, (2, 8, 8), dtype=torch.float64),
    "bfloat16": Case(mlp, dtype=torch.bfloat16),
    "float16": Case(mlp, dtype=torch.float16),
}

ONE_AT_A_TIME = {
    "branch on data": square(lambda m, x: m.a(x) if x.abs().max() < 50 else m.b(x)),
    "custom function": square(lambda m, x: Double.apply(m.a(x))),
    "embedding by frequency": embedding(scale_grad_by_freq=True),
    "lstm, projected": recurrent(nn.LSTM, proj_size=2),
    "lstm, packed": Case(lambda: headed(Net(packed, a=nn.LSTM(6, 4))), (3, 6)),
}
