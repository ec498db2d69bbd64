"""Records a second in training: a plain step, Opacus at its best, and `edge-agent train`.

Ours is what the command reports for a whole run in a new worker process: sampling, reading from
disk, clipping, cryptographic noise and the update. The other two step on one batch in memory, and
Opacus draws its noise with `torch.randn`. Each contender has a process of its own, so that none
inherits another's heap. They take turns, and the figure is the median turn. The output is a
Markdown table. All three use a GPU where torch sees one.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
from models import WORKLOADS, Workload
from opacus import PrivacyEngine
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from edge_agent.agent import enrol as agent_enrol
from edge_agent.hub import enrol as hub_enrol
from edge_agent.node.home import Home
from edge_agent.steering import change_setting
from edge_agent.tiers import Tier
from edge_agent.training.gpu.placing import best_device
from edge_agent.worker import recipes

TURN_SECONDS = 0.5
COLUMNS = (
    "Model",
    "Batch",
    "Not private",
    "Opacus",
    "Its best mode",
    "Ours",
    "Ours / Opacus",
    "Ours / not private",
)
RATIOS = "over_opacus", "over_plain"
RECIPE = """
import sys
sys.path.append({folder!r})
from models import WORKLOADS
build_model = WORKLOADS[{name!r}].build
"""
# The worker's own job, on a clock that runs only while it has a processor.
ON_CPU_TIME = """
import gc, json, pathlib, sys, time
from edge_agent.node.home import Home
from edge_agent.worker.jobs import Jobs
from scheduler.clock import Instant
gc.set_threshold(100_000)
home = Home(pathlib.Path(sys.argv[1]), lambda: Instant(time.time(), time.process_time(), ""))
print(json.dumps(Jobs(home).train()))
"""

Step = Callable[[], None]
Timer = Callable[[], float]


def make_step(model: nn.Module, inputs: Tensor, targets: Tensor, opacus_mode: str | None) -> Step:
    loss = nn.CrossEntropyLoss()
    if opacus_mode is not None and not ModuleValidator.is_valid(model):
        model = ModuleValidator.fix(model).to(inputs.device)  # It has an LSTM of its own.
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    if opacus_mode is not None:
        model, optimizer, *rest = PrivacyEngine(accountant="rdp").make_private(
            module=model,
            optimizer=optimizer,
            criterion=loss,
            data_loader=DataLoader(TensorDataset(inputs, targets), batch_size=len(inputs)),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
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


def step_seconds(step: Step, seconds: float, timer: Timer) -> float:
    """The mean over at least one step, and about `seconds`."""
    start, steps = timer(), 0
    while not steps or timer() - start < seconds:
        step()
        steps += 1
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (timer() - start) / steps


def fastest(workload: Workload, modes: list[str | None], timer: Timer) -> tuple[str, Step]:
    """The best of the given Opacus modes, in the better memory layout."""
    inputs, targets = (each.to(best_device()) for each in workload.records(workload.batch_size))
    layouts = [torch.contiguous_format] + [torch.channels_last] * (inputs.dim() == 4)
    trials = []
    for mode, layout in product(modes, layouts):
        name = f"{mode}, channels last" if layout == torch.channels_last else str(mode)
        model, laid_out = workload.build().to(inputs.device), inputs
        if layout == torch.channels_last:
            model, laid_out = model.to(memory_format=layout), inputs.to(memory_format=layout)
        try:
            step = make_step(model, laid_out, targets, mode)
            step_seconds(step, 0, timer)
        except (RuntimeError, NotImplementedError) as error:
            print(f"  (Opacus {name} fails: {str(error).splitlines()[0][:70]})", file=sys.stderr)
            continue
        trials.append((step_seconds(step, 0.25, timer), name, step))
    _, name, step = min(trials, key=lambda trial: trial[0])
    return name, step


def contend(
    name: str, modes: list[str | None], threads: int, timer: Timer, pipe: Connection
) -> None:
    """Report the mode that was chosen, then a turn's records a second whenever asked."""
    torch.set_num_threads(threads)
    mode, step = fastest(WORKLOADS[name], modes, timer)
    pipe.send(mode)
    while pipe.recv():
        pipe.send(WORKLOADS[name].batch_size / step_seconds(step, TURN_SECONDS, timer))


def make_agent(folder: Path, name: str, options: argparse.Namespace) -> Path:
    workload, recipe, data = WORKLOADS[name], folder / "recipe.py", folder / "records.npz"
    recipe.write_text(RECIPE.format(folder=str(Path(__file__).resolve().parent), name=name))
    inputs, targets = workload.records(options.records)
    np.savez(data, x=inputs.numpy(), y=targets.numpy())
    hub, agent = Home(folder / "hub"), Home(folder / "agent")
    training = {"batch_size": workload.batch_size, "steps": options.steps or workload.steps}
    recipes.found(hub, recipe, {"training": training})
    agent_enrol.init(agent, "agent", folder / "request")
    hub_enrol.enrol(hub, [folder / "request"], folder)
    recipes.join(agent, folder / "agent.grant", recipe)
    recipes.add_data(agent, recipes.learner_of(agent), data, Tier.UNCLASSIFIED)
    change_setting(agent, "resources.threads", str(options.threads))
    return agent.paths.folder


def our_rate(home: Path, options: argparse.Namespace) -> float:
    words = ["-m", "edge_agent", "--home", str(home), "train", "--json"]
    answer = subprocess.run(
        [sys.executable, *(["-c", ON_CPU_TIME, str(home)] if options.cpu_time else words)],
        env=os.environ | {"OMP_NUM_THREADS": str(options.threads)},
        stdout=subprocess.PIPE,
        check=True,
    )
    report = json.loads(answer.stdout)
    return report["steps"] * report["expected_batch"] / report["train_seconds"]


def measure(name: str, options: argparse.Namespace) -> dict:
    context, pipes, chosen = multiprocessing.get_context("fork"), [], []
    timer = time.process_time if options.cpu_time else time.perf_counter
    for modes in ([None], ["hooks", "ew", "ghost"]):
        pipe, their_end = context.Pipe()
        arguments = name, modes, options.threads, timer, their_end
        context.Process(target=contend, args=arguments, daemon=True).start()
        their_end.close()
        pipes.append(pipe)
        chosen.append(pipe.recv())

    def turn(pipe: Connection) -> float:
        pipe.send(True)
        return pipe.recv()

    figures = {"batch_size": WORKLOADS[name].batch_size, "opacus_mode": chosen[1]}
    with tempfile.TemporaryDirectory() as folder:
        # In a child, since the contenders must fork from a process whose allocator is untouched.
        with context.Pool(1) as pool:
            home = pool.apply(make_agent, (Path(folder), name, options))
        if not all(each.requires_grad for each in WORKLOADS[name].build().parameters()):
            figures["first_run"] = our_rate(home, options)
        turns = [(*map(turn, pipes), our_rate(home, options)) for _ in range(options.turns)]
    for pipe in pipes:
        pipe.send(False)
    plain, opacus, ours = map(statistics.median, zip(*turns, strict=True))
    ratios = {"over_opacus": ours / opacus, "over_plain": ours / plain}
    return figures | {"plain": plain, "opacus": opacus, "ours": ours} | ratios


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_figures(title: str, row: dict) -> None:
    batch, plain, opacus, ours = (
        f"{row[key]:,.0f}" for key in ("batch_size", "plain", "opacus", "ours")
    )
    if "first_run" in row:
        title, ours = f"{title}, after the first run", f"{ours} (first run {row['first_run']:,.0f})"
    ratios = (f"{row[ratio]:.2f}" for ratio in RATIOS)
    print_row(title, batch, plain, opacus, row["opacus_mode"], ours, *ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--records", type=int, default=4096, help="that the agent holds")
    parser.add_argument("--steps", type=int, help="in a run; the default suits a CPU")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    options = parser.parse_args()
    if unknown := set(options.models) - set(WORKLOADS):
        parser.error(f"unknown model {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    if min(options.turns, options.threads, options.records) < 1:
        parser.error("--turns, --threads and --records must be at least 1")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # Opacus warns about its insecure noise and its hooks

    print_row(*COLUMNS)
    print("|---" * len(COLUMNS) + "|")
    rows, means = {}, {}
    names = [name for name in WORKLOADS if name in (options.models or WORKLOADS)]
    standard = [name for name in names if WORKLOADS[name].standard]
    for name in names:
        rows[name] = measure(name, options)
        print_figures(WORKLOADS[name].title, rows[name])
        if [name] == standard[-1:]:
            means = {r: statistics.geometric_mean(rows[n][r] for n in standard) for r in RATIOS}
            cells = (f"**{mean:.2f}**" for mean in means.values())
            if len(standard) > 1:
                print_row(f"**Geometric mean of those {len(standard)}**", *[""] * 5, *cells)
    if options.json:
        method = {key: getattr(options, key) for key in ("threads", "records", "steps", "cpu_time")}
        options.json.write_text(json.dumps(method | {"models": rows, "mean": means}, indent=2))


if __name__ == "__main__":
    main()
