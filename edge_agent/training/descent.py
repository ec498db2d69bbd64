"""DP-SGD. Records reach the weights here and nowhere else, clipped and under noise."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from edge_agent import rates
from edge_agent.codec.uplink import Floats
from edge_agent.privacy.randomness import Randomness
from edge_agent.training import weights
from edge_agent.training.clipping import Clipper
from edge_agent.training.feeding import Batch
from store.transaction import Row

_NOISE_AT_ONCE = 1 << 17
_ALIGNMENT = 16
_VALUES_COMPARED = 4096
_STANDARD_ERRORS = 4


class PrivateDescent:
    def __init__(
        self,
        model: nn.Module,
        clipper: Clipper,
        sample: Callable[[], Iterable[Batch]],
        randomness: Randomness,
        run: Row,
        base: Floats,
        progress: Floats,
    ) -> None:
        self._clipper = clipper
        self._sample = sample
        self._run = run
        self._rate = run.learning_rate
        self._last: Floats | None = None
        parameters = list(weights.trainable(model).values())
        start = torch.from_numpy(base).to(parameters[0].device)
        self._change = torch.from_numpy(np.array(progress)).to(start.device)
        shaped = (weights.shaped_like(parameters, flat) for flat in (start, self._change))
        self._weights = list(zip(parameters, *shaped, strict=True))
        self._deviation = run.noise_multiplier * run.clip_norm
        self._noise = _noise(randomness, len(start), self._deviation)
        clipper.expect(run.expected_batch)

    def step(self) -> None:
        run = self._run
        for weight, start, change in self._weights:
            torch.add(start, change, out=weight.detach())
        total = next(self._noise).to(self._change.device)
        for inputs, targets in self._sample():
            self._clipper.add_clipped_sum(total, inputs, targets, run.clip_norm)
        self._brake_if_bouncing(total)
        # The divisor is the public expected size. The real size would give a record away.
        self._change.add_(total, alpha=-self._rate / run.expected_batch)
        # FedProx, after the noise. Solved for the new weights, it is stable at any μ.
        self._change.div_(1 + self._rate * run.proximal_mu)

    def change(self) -> Floats:
        change: Floats = self._change.cpu().numpy()
        return change

    def _brake_if_bouncing(self, total: Tensor) -> None:
        """Halve the rate when a step points back at the last, as noise never does.

        Clipped steps do not shrink near the optimum, so on an easy task they would jump across it
        for ever. This sees only noised sums, and so costs no privacy.
        """
        sample = total[:: 1 + len(total) // _VALUES_COMPARED].cpu().numpy().copy()
        if self._last is not None:
            length = math.sqrt(np.linalg.norm(sample) * np.linalg.norm(self._last)) or 1.0
            if rates.are_opposed(sample, self._last, _STANDARD_ERRORS * self._deviation / length):
                self._rate /= 2
        self._last = sample


def _noise(randomness: Randomness, count: int, deviation: float) -> Iterator[Tensor]:
    """New noise for each step. A small model's is drawn for several, to share a fixed cost."""
    width = math.ceil(count / _ALIGNMENT) * _ALIGNMENT
    steps = max(1, _NOISE_AT_ONCE // width)
    while True:
        yield from randomness.normal(steps * width, deviation).view(steps, width)[:, :count]
