"""Each step's noise, on the model's device. It is always drawn on the CPU, from `Randomness`."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import torch
from torch import Tensor

from edge_agent.privacy.randomness import Randomness

_FEWEST_AT_ONCE = 1 << 17
_MOST_FOR_A_THREAD = 1 << 20
_ALIGNMENT = 16


def noise_for_steps(
    randomness: Randomness, count: int, deviation: float, device: torch.device
) -> Iterator[Tensor]:
    """A small model's is drawn for several steps together, to share a fixed cost."""
    width = math.ceil(count / _ALIGNMENT) * _ALIGNMENT
    steps = max(1, _FEWEST_AT_ONCE // width)
    ahead = drawn_ahead(randomness, steps * width, deviation, device)
    while True:
        drawn = randomness.normal(steps * width, deviation) if device.type == "cpu" else next(ahead)
        yield from drawn.view(steps, width)[:, :count]


def drawn_ahead(
    randomness: Randomness, count: int, deviation: float, device: torch.device
) -> Iterator[Tensor]:
    """By the threads that a GPU leaves idle. No stream has two draws under way at once."""
    parts = math.ceil(count / _MOST_FOR_A_THREAD)
    size = math.ceil(count / parts)
    streams = [randomness.child() for _ in range(torch.get_num_threads())]
    with ThreadPoolExecutor(len(streams)) as pool:
        draws = (pool.submit(stream.normal, size, deviation) for stream in cycle(streams))
        under_way = deque(next(draws) for _ in streams)
        while True:
            noise = torch.empty(parts, size, dtype=torch.float32, device=device)
            for part in noise:
                part.copy_(under_way.popleft().result())
                under_way.append(next(draws))
            yield noise.view(-1)[:count]
