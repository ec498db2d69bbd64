"""Makes an index or a label out of range raise on a GPU, as it does on a CPU.

There it would trip an assertion inside the kernel, after which the process can no longer use the
GPU at all. The checks wrap torch's own kernels, so they see every call, whatever makes it.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

# Takes a kernel's arguments, and raises IndexError if one is out of range.
Guard = Callable[..., None]


def _require(values: Tensor, allowed: Tensor) -> None:
    if not allowed.all():
        raise IndexError(f"{values[~allowed][0].item()} is out of bounds")


def _between(values: Tensor, least: int, most: int) -> None:
    _require(values, values.clamp(least, most) == values)


def _along(values: Tensor, dim: int, index: Tensor, *_: Any) -> None:
    _between(index, 0, values.shape[dim] - 1 if values.dim() else 0)


def _subscripts(values: Tensor, indices: Sequence[Tensor | None], *_: Any) -> None:
    dim = 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dim += index.dim() - 1
        elif index is not None:
            _between(index, -values.shape[dim], values.shape[dim] - 1)
        dim += 1


def _looked_up(backprops: Tensor, index: Tensor, rows: int, *_: Any) -> None:
    _between(index, 0, rows - 1)


def _rows(table: Tensor, index: Tensor, *_: Any) -> None:
    _between(index, 0, len(table) - 1)


def _labels(scores: Tensor, labels: Tensor, *options: Any) -> None:
    classes, ignored = scores.shape[scores.dim() > 1], options[2]
    _require(labels, (labels.clamp(0, classes - 1) == labels) | (labels == ignored))


def _labels_again(backprops: Tensor, *arguments: Any) -> None:
    _labels(*arguments)


def _chances(predicted: Tensor, wanted: Tensor, *_: Any) -> None:
    _between(predicted, 0, 1)
    _between(wanted, 0, 1)


_GUARDS: dict[str, Guard] = {
    **dict.fromkeys(["index_select", "gather", "index_add", "index_add_"], _along),
    **dict.fromkeys(["scatter.src", "scatter_.src", "scatter.value", "scatter_.value"], _along),
    **dict.fromkeys(["scatter_add", "scatter_add_"], _along),
    **dict.fromkeys(["index.Tensor", "_index_put_impl_"], _subscripts),
    **dict.fromkeys(["_embedding_bag", "_embedding_bag_forward_only"], _rows),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _labels),
    **dict.fromkeys(["nll_loss_backward", "nll_loss2d_backward"], _labels_again),
    "embedding_dense_backward": _looked_up,
    "binary_cross_entropy": _chances,
}


def guard_kernels(backend: str) -> torch.library.Library:
    """For as long as the result is kept."""
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for name, guard in _GUARDS.items():
            kernel = torch.library.get_kernel(f"aten::{name}", backend)
            library.impl(name, partial(_call, kernel, guard), backend, with_keyset=True)  # type: ignore[no-untyped-call]
    return library


def _call(kernel: Any, guard: Guard, keys: Any, *args: Any, **kwargs: Any) -> Any:
    guard(*args)
    return kernel.call_boxed(keys, *args, **kwargs)
