"""Records a CPU-second in one training step: not private, Opacus at its best, and ours.

    python benchmarks/clipping.py [--seconds 3] [MODEL ...]

One thread, batch 256, data in memory. A private step is clipping, noise and the SGD update. Opacus
draws its noise with `torch.randn`; ours is cryptographic. Each contender has a process of its
own, so that none inherits another's heap, and they take turns, so that a busy machine slows them
alike.
"""

import argparse
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from itertools import product
from multiprocessing.connection import Connection

import torch
from models import WORKLOADS, Workload
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from edge_agent.privacy.randomness import Randomness
from edge_agent.training.clipping import choose_clipper

BATCH = 256
CLIP_NORM = 1.0
NOISE_MULTIPLIER = 1.0
LEARNING_RATE = 0.01
TURNS = 5

Step = Callable[[], None]


def plain_step(model: nn.Module, inputs: Tensor, targets: Tensor, opacus_mode: str | None) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    loss = nn.CrossEntropyLoss()
    if opacus_mode is not None:
        model, optimizer, *rest = PrivacyEngine(accountant="rdp").make_private(
            module=model,
            optimizer=optimizer,
            criterion=loss,
            data_loader=DataLoader(TensorDataset(inputs, targets), batch_size=BATCH),
            noise_multiplier=NOISE_MULTIPLIER,
            max_grad_norm=CLIP_NORM,
            poisson_sampling=False,
            grad_sample_mode=opacus_mode,
        )
        if opacus_mode == "ghost":
            loss = rest[0]

    def step() -> None:
        optimizer.zero_grad(set_to_none=True)
        loss(model(inputs), targets).backward()
        optimizer.step()

    return step


def our_step(workload: Workload, inputs: Tensor, targets: Tensor) -> Step:
    model = workload.build()
    clipper = choose_clipper(model, nn.CrossEntropyLoss(reduction="none"), *workload.batch(4))
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    randomness = Randomness()

    def step() -> None:
        total = clipper.clipped_sum(inputs, targets, CLIP_NORM)
        total.add_(randomness.normal(len(total)), alpha=NOISE_MULTIPLIER * CLIP_NORM)
        for parameter, part in zip(parameters, total.split(sizes), strict=True):
            parameter.data.add_(part.view(parameter.shape), alpha=-LEARNING_RATE / BATCH)

    return step


def step_seconds(step: Step, seconds: float) -> list[float]:
    """The CPU time of each step, for at least one step and about `seconds`."""
    times: list[float] = []
    while not times or sum(times) < seconds:
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
    return times


def fastest(
    workload: Workload, inputs: Tensor, targets: Tensor, modes: list[str | None]
) -> tuple[str, Step]:
    """The best of the given Opacus modes, in the better memory layout."""
    layouts = [torch.contiguous_format] + [torch.channels_last] * (inputs.dim() == 4)
    trials = []
    for mode, layout in product(modes, layouts):
        name = f"{mode}, channels last" if layout == torch.channels_last else str(mode)
        model, laid_out = workload.build(), inputs
        if layout == torch.channels_last:
            model, laid_out = model.to(memory_format=layout), inputs.to(memory_format=layout)
        try:
            step = plain_step(model, laid_out, targets, mode)
            step()
        except (RuntimeError, NotImplementedError) as error:
            print(f"  (Opacus {name} fails: {str(error).splitlines()[0][:70]})")
            continue
        trials.append((min(step_seconds(step, 0.3)), name, step))
    _, name, step = min(trials, key=lambda trial: trial[0])
    return name, step


def contend(contender: str, name: str, pipe: Connection) -> None:
    """Report the mode that was chosen, then time steps whenever asked."""
    workload = WORKLOADS[name]
    inputs, targets = workload.batch(BATCH)
    if contender == "ours":
        mode, step = "", our_step(workload, inputs, targets)
    else:
        modes = ["hooks", "ew", "ghost"] if contender == "opacus" else [None]
        mode, step = fastest(workload, inputs, targets, modes)
    step()
    pipe.send(mode)
    while seconds := pipe.recv():
        pipe.send(step_seconds(step, seconds))


def measure(name: str, seconds: float) -> tuple[list[float], str]:
    """Records a second for the plain step, Opacus and ours, and the best mode of Opacus."""
    context = multiprocessing.get_context("fork")
    pipes, modes = [], []
    for contender in ("plain", "opacus", "ours"):
        pipe, their_end = context.Pipe()
        context.Process(target=contend, args=(contender, name, their_end), daemon=True).start()
        their_end.close()
        pipes.append(pipe)
        modes.append(pipe.recv())
    times: list[list[float]] = [[] for _ in pipes]
    for _ in range(TURNS):
        for pipe, seen in zip(pipes, times, strict=True):
            pipe.send(seconds / TURNS)
            seen += pipe.recv()
    for pipe in pipes:
        pipe.send(None)
    return [BATCH / statistics.median(seen) for seen in times], modes[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=2, help="for each contender and model")
    options = parser.parse_args()
    if unknown := set(options.models) - set(WORKLOADS):
        parser.error(f"unknown model {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # Opacus warns about its insecure noise and its hooks

    print(f"{'':16}{'not private':>12}{'Opacus':>10}{'ours':>10}{'/Opacus':>9}{'/plain':>8}  mode")
    ratios = []
    for name in options.models or WORKLOADS:
        (plain, opacus, ours), mode = measure(name, options.seconds)
        ratios.append((ours / opacus, ours / plain))
        rates = f"{plain:12,.0f}{opacus:10,.0f}{ours:10,.0f}"
        print(f"{name:16}{rates}{ours / opacus:9.2f}{ours / plain:8.2f}  {mode}", flush=True)
    over_opacus, over_plain = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"{'geometric mean':48}{over_opacus:9.2f}{over_plain:8.2f}")


if __name__ == "__main__":
    main()
