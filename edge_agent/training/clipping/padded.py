"""A chunk that is always of one size, as a GPU needs.

A GPU picks its kernels by their tensors' sizes, and each kernel rounds in its own way. If the size
followed the batch, one more record could change the gradients of all the others.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from edge_agent.training.clipping.gradients import Gradients, add_clipped, squared_norms
from edge_agent.training.weights import shaped_like

Path = Callable[[Tensor, Tensor], dict[int, Gradients]]


class PaddedChunk:
    """For up to `size` records in the form of the one in `blank`."""

    def __init__(
        self, path: Path, parameters: Sequence[Tensor], blank: Sequence[Tensor], size: int
    ) -> None:
        self._path = path
        self._held = [each.new_empty(size, *each.shape[1:]) for each in blank]
        count = sum(parameter.numel() for parameter in parameters)
        self._sum = parameters[0].new_zeros(count, dtype=torch.float32)
        self._totals = shaped_like(parameters, self._sum)
        self._clip_norms = self._sum.new_zeros(size)

    def clipped_sum(self, inputs: Tensor, targets: Tensor, clip_norm: float) -> Tensor | None:
        """Good until the next call. None if a record is bad."""
        self._hold((inputs, targets), clip_norm)
        return self._sum if self._work() else None

    def _hold(self, chunk: Sequence[Tensor], clip_norm: float) -> None:
        """The places left over get copies of the first record, clipped to nothing."""
        count = len(chunk[0])
        for held, given in zip(self._held, chunk, strict=True):
            held[:count], held[count:] = given.detach(), given[:1].detach()
        self._clip_norms.zero_()[:count].fill_(clip_norm)

    def _work(self) -> bool:
        self._sum.zero_()
        if not (gradients := self._path(*self._held)):
            return True
        with torch.inference_mode():
            squares = squared_norms(gradients)
            finite = bool(squares.isfinite().all())
            add_clipped(self._totals, gradients, squares, self._clip_norms)
        return finite
