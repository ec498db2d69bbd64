"""Cuts images into the patches that a convolution sees, which makes it a linear layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

# Torch's strided copies and sums are slow when they move fewer adjacent numbers than these.
_SHORT_RUN, _LONG_RUN = 32, 128
_SHORTEST_BAG_ROW = 8


@dataclass(frozen=True)
class Window:
    """A 2-d convolution's geometry, each part as (rows, columns)."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]

    @classmethod
    def of(cls, dims: int, size: Any, stride: Any, padding: Any, dilation: Any) -> Window:
        """From the settings of a 1-d or 2-d layer."""
        return cls(
            pair(size, dims, 1),
            pair(stride, dims, 1),
            pair(padding, dims, 0),
            pair(dilation, dims, 1),
        )

    def is_narrow(self, channels: int) -> bool:
        return self.size[1] * channels < _SHORT_RUN

    def patches(self, images: Tensor) -> Tensor:
        """`[images, rows, columns, patch]`, where a patch has its channels last."""
        patches: Tensor = _Patches.apply(images, self)
        return patches

    def cut(self, images: Tensor) -> Tensor:
        pixels = images.movedim(1, -1)
        if any(self.padding):
            rows, columns = self.padding
            pixels = functional.pad(pixels, (0, 0, columns, columns, rows, rows))
        run = self.size[1] * images.shape[1]
        if not pixels.is_cpu or self.dilation != (1, 1) or run >= _LONG_RUN:
            return self.slide(pixels).flatten(3)
        pixels = pixels.detach().contiguous()
        if run >= _SHORT_RUN or self.size[0] <= self.stride[0]:
            return _copy_runs(self.slide(pixels).flatten(4)).flatten(3)
        # In a strip of the image as wide as the window, each patch is one long run.
        strips = pixels.unfold(2, self.size[1], self.stride[1]).permute(0, 2, 1, 4, 3)
        strips = _copy_runs(strips.flatten(3)).flatten(2)
        return _copy_runs(
            strips.unfold(2, self.size[0] * run, self.stride[0] * run).transpose(1, 2)
        )

    def fold(self, patches: Tensor, shape: torch.Size) -> Tensor:
        """Images of `shape`, with each patch added onto the place that it was cut from."""
        count, channels, height, width = shape
        rows, columns = self.padding
        padded = torch.Size((height + 2 * rows, width + 2 * columns, channels))
        in_bags = patches.is_cpu and self._unit(padded) >= _SHORTEST_BAG_ROW
        add = self._add_in_bags if in_bags else self._add_in_parts
        pixels = add(patches.reshape(count, -1), padded)
        return pixels[:, rows : rows + height, columns : columns + width].movedim(-1, 1)

    def _unit(self, padded: torch.Size) -> int:
        """How many adjacent numbers always move together."""
        together = math.gcd(self.size[1], self.stride[1], padded[1]) if self.dilation[1] == 1 else 1
        return together * padded[2]

    def _add_in_bags(self, patches: Tensor, padded: torch.Size) -> Tensor:
        """An embedding bag gathers and sums short rows in one pass."""
        unit = self._unit(padded)
        sources, starts = _bags(self, padded, unit)
        shifts = torch.arange(len(patches)).unsqueeze(1) * len(sources)
        sources, starts = (sources + shifts).flatten(), (starts + shifts).flatten()
        sums = functional.embedding_bag(sources, patches.reshape(-1, unit), starts, mode="sum")
        return sums.view(-1, *padded)

    def _add_in_parts(self, patches: Tensor, padded: torch.Size) -> Tensor:
        pixels = patches.new_zeros(len(patches), *padded)
        places = self.slide(pixels)
        patches = patches.reshape(places.shape)
        # Parts of the window no larger than its stride never overlap, so each is one addition.
        down, across = (
            s if gap == 1 else 1 for s, gap in zip(self.stride, self.dilation, strict=True)
        )
        for top, left in product(range(0, self.size[0], down), range(0, self.size[1], across)):
            part = ..., slice(top, top + down), slice(left, left + across), slice(None)
            places[part].add_(patches[part])
        return pixels

    def slide(self, pixels: Tensor) -> Tensor:
        """A view of padded pixels as `[images, rows, columns, *size, channels]`."""
        for dim in (0, 1):
            span = self.dilation[dim] * (self.size[dim] - 1) + 1
            pixels = pixels.unfold(dim + 1, span, self.stride[dim])[..., :: self.dilation[dim]]
        return pixels.movedim(3, -1)


class _Patches(torch.autograd.Function):
    """Autograd's own way back through `unfold` is many times slower than `fold`."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, window: Window) -> Tensor:
        ctx.window, ctx.shape = window, images.shape
        return window.cut(images)

    @staticmethod
    def backward(ctx: Any, backprops: Tensor) -> tuple[Tensor, None]:
        return ctx.window.fold(backprops, ctx.shape), None


def pair(sizes: int | Sequence[int], dims: int, for_rows: int) -> tuple[int, int]:
    """A setting of a 1-d or 2-d window, as that of a 2-d one."""
    given = [sizes] if isinstance(sizes, int) else sizes
    return (for_rows if dims == 1 else given[0]), given[-1]


def _copy_runs(values: Tensor) -> Tensor:
    """`contiguous`, for a view whose last dimension already is. NumPy moves each run at once."""

    def as_runs(tensor: Tensor) -> NDArray[np.void]:
        as_bytes = tensor.view(torch.uint8).numpy()
        return as_bytes.view(f"V{as_bytes.shape[-1]}")

    if values.shape[-1] == 1 or not values.numel():
        return values.contiguous()
    copy = values.new_empty(values.shape)
    np.copyto(as_runs(copy), as_runs(values))
    return copy


@lru_cache(maxsize=32)
def _bags(window: Window, padded: torch.Size, unit: int) -> tuple[Tensor, Tensor]:
    """An image's patches' units in order of the place they came from, and each place's first."""
    places = torch.arange(padded.numel()).view(1, *padded)
    places, sources = (window.slide(places).flatten()[::unit] // unit).sort(stable=True)
    return sources, torch.searchsorted(places, torch.arange(padded.numel() // unit))
