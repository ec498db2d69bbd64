"""Cuts images into the patches that a convolution sees, which makes it a linear layer."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# A strided copy is slow when it moves fewer adjacent numbers than this; a gather is then faster.
_SHORT_RUN = 32


@dataclass(frozen=True)
class Window:
    """A 2-d convolution's geometry, each part as (rows, columns)."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]

    def is_narrow(self, channels: int) -> bool:
        return self.size[1] * channels < _SHORT_RUN

    def patches(self, images: Tensor) -> Tensor:
        """`[images, rows, columns, patch]`, where a patch has its channels last."""
        patches: Tensor = _Patches.apply(images, self)  # type: ignore[no-untyped-call]
        return patches

    def cut(self, images: Tensor) -> Tensor:
        pixels = images.movedim(1, -1)
        if any(self.padding):
            rows, columns = self.padding
            pixels = functional.pad(pixels, (0, 0, columns, columns, rows, rows))
        if not self.is_narrow(images.shape[1]):
            return self.slide(pixels).flatten(3)
        places = _places(self, pixels.shape[1:], pixels.device)
        return pixels.flatten(1).index_select(1, places.flatten()).view(-1, *places.shape)

    def fold(self, patches: Tensor, shape: torch.Size) -> Tensor:
        """Images of `shape`, with each patch added onto the place that it was cut from."""
        count, channels, height, width = shape
        rows, columns = self.padding
        pixels = patches.new_zeros(count, height + 2 * rows, width + 2 * columns, channels)
        places = self.slide(pixels)
        patches = patches.reshape(places.shape)
        # Parts of the window no larger than its stride never overlap, so each is one addition.
        down, across = (
            s if gap == 1 else 1 for s, gap in zip(self.stride, self.dilation, strict=True)
        )
        for top, left in product(range(0, self.size[0], down), range(0, self.size[1], across)):
            part = ..., slice(top, top + down), slice(left, left + across), slice(None)
            places[part].add_(patches[part])
        return pixels[:, rows : rows + height, columns : columns + width].movedim(-1, 1)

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


@lru_cache(maxsize=32)
def _places(window: Window, shape: torch.Size, device: torch.device) -> Tensor:
    """Where in a flattened image each number of each patch lies."""
    pixels = torch.arange(shape.numel(), device=device).view(1, *shape)
    return window.slide(pixels)[0].flatten(2).contiguous()
