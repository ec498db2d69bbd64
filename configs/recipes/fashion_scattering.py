"""Fashion-MNIST through fixed wavelet scattering features and a linear head.

Under privacy noise, good fixed features beat learned ones (Tramèr and Boneh 2021). They follow from
formulas alone, so they spend no budget, and an agent computes them once for each record.
"""

import math

import torch
from torch import nn
from torch.nn import functional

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
SIDE, CELLS, ANGLES = 28, 7, 8
CHANNELS = (1 + ANGLES) ** 2


def wavelets(scale, radius):
    """Morlet wavelets at each angle, as convolution weights: the real parts, then the imaginary."""
    offsets = torch.arange(-radius, radius + 1.0)
    angles = torch.arange(ANGLES).view(-1, 1, 1) * math.pi / ANGLES
    along = (angles.cos() * offsets[:, None] + angles.sin() * offsets) / scale
    across = (angles.cos() * offsets - angles.sin() * offsets[:, None]) / scale
    envelope = torch.exp(-((along / 0.8) ** 2 + (across / 1.6) ** 2) / 2)
    envelope = envelope / envelope.sum((1, 2), keepdim=True)
    wave = torch.exp(0.75j * math.pi * along)
    # Less its mean, a wavelet ignores even brightness.
    bank = envelope * (wave - (envelope * wave).sum((1, 2), keepdim=True))
    return torch.cat([bank.real, bank.imag]).unsqueeze(1)


def averages(stride):
    """A Gaussian mean around each cell's centre, as a matrix over every `stride`-th pixel."""
    centres = (torch.arange(CELLS) + 0.5) * SIDE / CELLS - 0.5
    distances = torch.arange(0, SIDE, stride)[:, None] - centres
    return (-((distances / 1.6) ** 2) / 2).softmax(0)


def responses(images, bank, stride):
    """The modulus of each wavelet's response to each channel."""
    planes = functional.pad(images, [bank.shape[-1] // 2] * 4, mode="reflect").flatten(0, 1)
    real, imaginary = functional.conv2d(planes.unsqueeze(1), bank, stride=stride).chunk(2, 1)
    moduli = (real * real + imaginary * imaginary).sqrt()
    return moduli.reshape(len(images), -1, *moduli.shape[2:])


class Scattering(nn.Module):
    """Orders 0 to 2 over two scales (J = 2, L = 8): from 1×28×28 to 81×7×7."""

    def __init__(self):
        super().__init__()
        self.register_buffer("fine", wavelets(scale=1, radius=4))
        self.register_buffer("coarse", wavelets(scale=2, radius=7))
        self.register_buffer("fine_cells", averages(stride=1))
        self.register_buffer("coarse_cells", averages(stride=2))

    def forward(self, images):
        fine = torch.cat([images, responses(images, self.fine, stride=1)], 1)
        coarse = responses(fine, self.coarse, stride=2)
        scales = (fine, self.fine_cells), (coarse, self.coarse_cells)
        return torch.cat([cells.T @ planes @ cells for planes, cells in scales], 1)


def build_model():
    head = nn.Linear(CHANNELS * CELLS**2, len(CLASSES))
    nn.init.zeros_(head.weight)
    # Each record is normalised by its own statistics, so none is fitted to private data.
    norm = nn.GroupNorm(27, CHANNELS, affine=False)
    return nn.Sequential(Scattering(), norm, nn.Flatten(), head)


def prepare(record):
    # Image files arrive scaled from 0 to 1; arrays arrive as they were saved.
    brightness = record / 255 if record.dtype == torch.uint8 else record
    return brightness.reshape(1, SIDE, SIDE)
