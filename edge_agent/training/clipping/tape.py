"""Notes where a chunk's forward pass used each parameter, for one backward pass to fill in.

The model runs under `torch.vmap`, so its code sees a batch of one record. Underneath, each tensor
holds the whole chunk. `Tape.unwrap` and `Tape.wrap` cross between the two views.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch  # the public way, an autograd.Function, costs far more a call
from torch.autograd.graph import GradientEdge, get_gradient_edge

from edge_agent.training.clipping.gradients import Gradients, Whole, combine

# Turns the gradient at a layer's output into the gradients of one of its parameters.
Formula = Callable[[Tensor], Gradients]


class UntrackedParameter(RuntimeError):
    """A parameter reached the loss by a way that the tape cannot see, such as compiled code."""


@cache
def _load_vmap_rules() -> None:
    """The first call of `torch.vmap` registers the rules that are written in Python."""
    torch.vmap(torch.neg)(torch.zeros(1))


class Tape:
    def __init__(self, parameters: Sequence[Tensor], records: int) -> None:
        self.records = records
        self._parameters = parameters
        self._positions = {id(parameter): at for at, parameter in enumerate(parameters)}
        self._stand_ins = {id(p): p.detach().requires_grad_() for p in parameters}
        self._copies: dict[int, Tensor] = {}
        self._watched: list[tuple[GradientEdge, list[tuple[int, Formula]]]] = []
        self._level = 0

    def __enter__(self) -> Tape:
        """Enter vmap as `torch.vmap` does, without its costly handling of nested arguments."""
        _load_vmap_rules()
        self._level = _functorch._vmap_increment_nesting(self.records, "different")
        return self

    def __exit__(self, *error: object) -> None:
        _functorch._vmap_decrement_nesting()

    def outside(self, rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a rule with vmap set aside, which taxes even the operations that it leaves alone.

        So a rule may ask a tensor of the model's for its shape, but must `unwrap` it to compute.
        """
        layer = _functorch.pop_dynamic_layer_stack()
        try:
            return rule(self, *args, **kwargs)
        finally:
            _functorch.push_dynamic_layer_stack(layer)

    def inside_other_transform(self) -> bool:
        return _functorch.current_level() != self._level

    def unwrap(self, tensor: Tensor) -> Tensor:
        """Every record's value of a tensor of the model's, stacked along a new dimension 0."""
        values, dim = _functorch._unwrap_batched(self.own_copy(tensor), self._level)
        if dim is None:
            return values.expand(self.records, *values.shape)
        return values.movedim(dim, 0) if dim else values

    def wrap(self, values: Tensor) -> Tensor:
        return _functorch._add_batch_dim(values, 0, self._level)

    def same_for_all(self, *tensors: Tensor | None) -> bool:
        return not any(t is not None and _functorch.is_batchedtensor(t) for t in tensors)

    def trains(self, value: object) -> bool:
        return id(value) in self._positions

    def stand_in[MaybeTensor: (Tensor, Tensor | None)](self, tensor: MaybeTensor) -> MaybeTensor:
        """A parameter's value for a layer whose output will be watched."""
        return tensor if tensor is None else self._stand_ins.get(id(tensor), tensor)

    def own_copy(self, tensor: Tensor) -> Tensor:
        """Give each record its own view of a parameter, so that autograd keeps them apart.

        This is exact for any operation, and is used wherever no cheaper formula is known.
        """
        if not self.trains(tensor):
            return tensor
        if id(tensor) not in self._copies:
            with torch.enable_grad():  # the first use may lie in a `no_grad` block
                copies = self.stand_in(tensor).expand(self.records, *tensor.shape)
                self.watch(copies, (tensor, Whole))
                self._copies[id(tensor)] = self.wrap(copies)
        return self._copies[id(tensor)]

    def watch(self, output: Tensor, *formulas: tuple[Tensor | None, Formula]) -> None:
        """Ask for the gradient at `output` as it is now, whatever is later done to it in place.

        That only works if `output` is not a view, or is one that cannot be written to.
        """
        wanted = [(self._positions[id(p)], formula) for p, formula in formulas if self.trains(p)]
        if wanted and output.requires_grad:
            self._watched.append((get_gradient_edge(output), wanted))

    def forget(self) -> None:
        """Formulas refer back to the tape, and that cycle would keep a chunk's memory for long."""
        self._watched.clear()

    def gradients(self, losses: Tensor) -> dict[int, Gradients]:
        """The gradients of the parameters that were used, by their position."""
        if not losses.requires_grad:
            return {}
        # Autograd skips the layers' weight gradients, because nobody asks for the stand-ins'.
        wanted: list[Any] = [*(edge for edge, _ in self._watched), *self._parameters]
        found = list(torch.autograd.grad(losses.sum(), wanted, allow_unused=True))
        if any(gradient is not None for gradient in found[len(self._watched) :]):
            raise UntrackedParameter("a parameter is used outside torch's Python functions")

        # Combining at a parameter's last use frees a convolution's patches while they are in cache.
        uses_left = Counter(at for _, formulas in self._watched for at, _ in formulas)
        uses: dict[int, list[Gradients]] = defaultdict(list)
        combined = {}
        with torch.no_grad():
            for _, formulas in self._watched:
                backprops = found.pop(0)
                for at, formula in formulas:
                    if backprops is not None:
                        uses[at].append(formula(backprops.float()))
                    uses_left[at] -= 1
                    if not uses_left[at] and at in uses:
                        combined[at] = combine(uses.pop(at))
        return combined
