"""Between a torch module and the layout, flat weights and frozen bytes that the rest works on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from edge_agent.codec.layout import Entry, Layout
from edge_agent.codec.tensors import frozen_digest
from edge_agent.codec.uplink import Floats
from edge_agent.errors import BadInput

# A version is stored whole with its master and momentum, and SQLite holds 1 GB in a value.
MOST_PARAMETERS = 100_000_000
MOST_FROZEN_BYTES = 900_000_000
_DTYPES = {
    f"{kind}{bits}"
    for kind, widths in {"float": (16, 32, 64), "int": (8, 16, 32, 64)}.items()
    for bits in widths
} | {"bfloat16", "uint8", "bool"}


def entries_of(model: nn.Module) -> tuple[Entry, ...]:
    entries, first_names = [], dict[int, str]()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
            raise BadInput(f"{name} in the model is not a sized tensor; give every layer its sizes")
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in _DTYPES:
            raise BadInput(f"{name} in the model is {dtype}, which cannot be carried")
        first = first_names.setdefault(id(tensor), name)
        trainable = isinstance(tensor, nn.Parameter) and tensor.requires_grad
        entries.append(
            Entry(name, tuple(tensor.shape), dtype, trainable, None if first == name else first)
        )
    return tuple(entries)


def describe(model: nn.Module) -> tuple[Layout, Floats, bytes]:
    entries, state = entries_of(model), model.state_dict()
    frozen = b"".join(
        state[entry.name].cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        for entry in entries
        if not entry.trainable and entry.same_as is None
    )
    layout = Layout(entries, frozen_digest(frozen))
    if not 0 < layout.parameters <= MOST_PARAMETERS or len(frozen) > MOST_FROZEN_BYTES:
        raise BadInput(
            f"the model has {layout.parameters:,} trainable parameters and {len(frozen):,} frozen "
            f"bytes; it needs 1 to {MOST_PARAMETERS:,} and at most {MOST_FROZEN_BYTES:,}"
        )
    if [entry.name for entry, _ in layout.trainable] != list(trainable(model)):
        raise BadInput("the model's state dict does not list its parameters as they are")
    flat = [state[entry.name].float().cpu().numpy().ravel() for entry, _ in layout.trainable]
    weights = np.concatenate(flat)
    if not np.isfinite(weights).all():
        raise BadInput("build_model() returned weights that are not finite")
    return layout, weights, frozen


def require_same(model: nn.Module, fleet: Layout) -> None:
    if difference := Layout(entries_of(model), b"").difference(fleet):
        raise BadInput(f"the recipe does not build the fleet's model: {difference}")


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


@torch.no_grad()
def load_frozen(model: nn.Module, layout: Layout, frozen: bytes) -> None:
    state, source = model.state_dict(), memoryview(frozen)
    for entry in layout.entries:
        if not entry.trainable and entry.same_as is None and entry.size:
            target = state[entry.name]
            values = torch.frombuffer(bytearray(source[: target.nbytes]), dtype=target.dtype)
            target.copy_(values.view(entry.shape))
            source = source[target.nbytes :]


@torch.no_grad()
def load_weights(parameters: list[nn.Parameter], weights: Tensor) -> None:
    for parameter, values in zip(parameters, shaped_like(parameters, weights), strict=True):
        parameter.copy_(values)


def shaped_like(parameters: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
    """Each parameter's part of a flat tensor, as a view."""
    pieces = flat.split_with_sizes([parameter.numel() for parameter in parameters])
    return [piece.view(each.shape) for piece, each in zip(pieces, parameters, strict=True)]
