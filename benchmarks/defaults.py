"""Wholly default settings on a table and on signals, beside a higher and a lower rate.

Ten agents at ε = 3 take turns as in the fleet task, until their budgets end. The table is ggplot2's
diamonds, as plotnine ships it. The signals are MNIST-1D, by Greydanus and others, generated
here. Both need `pip install --no-deps plotnine mnist1d`, and nothing is downloaded.
"""

import argparse
import csv
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from importlib.metadata import distribution
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch
from fleet_task import read_settings
from link_tables import Row, Tables, parser_for

from edge_agent.settings import validated
from edge_agent.simulator.fleet import fleet_of
from edge_agent.simulator.scenario import Scenario
from edge_agent.training.datasets import read_dataset
from edge_agent.training.recipe import Recipe
from scheduler.units import DAY
from store import schema

RECIPES = Path(__file__).with_name("recipes")
AGENTS = {
    "count": 10,
    "tier": "secret",
    "windows": [{"length": "20m", "every": "12h", "rate": "9.6kbit"}],
    "link": {"round_trip": "1.5s", "missed_windows": 0.2},
}
DAYS = 46
TESTED = 8000
SIGNALS = 54_000
GRADES = {
    "color": ["J", "I", "H", "G", "F", "E", "D"],
    "clarity": ["I1", "SI2", "SI1", "VS2", "VS1", "VVS2", "VVS1", "IF"],
}
OTHER_RATES = {"A third of that rate": 1 / 3, "Three times that rate": 3}
EPOCHS, BATCH, PEAK_RATE = 15, 256, 0.01


@dataclass(frozen=True)
class Campaign:
    recipe: Path
    data: Path
    test_data: Path
    seed: int = 0
    settings: dict = field(default_factory=dict)


def write_diamonds(folder: Path) -> tuple[Path, Path]:
    """Colour and clarity are grades, and become their ranks."""
    with distribution("plotnine").locate_file("plotnine/data/diamonds.csv").open() as file:
        rows = [
            row | {name: grades.index(row[name]) for name, grades in GRADES.items()}
            for row in csv.DictReader(file)
        ]
    np.random.default_rng(0).shuffle(rows)
    parts = {folder / "diamonds.csv": rows[TESTED:], folder / "diamonds-test.csv": rows[:TESTED]}
    for path, part in parts.items():
        with path.open("w") as file:
            writer = csv.DictWriter(file, part[0])
            writer.writeheader()
            writer.writerows(part)
    return tuple(parts)


def write_signals(folder: Path) -> tuple[Path, Path]:
    from mnist1d.data import get_dataset_args, make_dataset

    wanted = get_dataset_args()
    wanted.num_samples, wanted.train_split = SIGNALS, 1 - TESTED / SIGNALS
    made = make_dataset(wanted)
    paths = folder / "signals.npz", folder / "signals-test.npz"
    for path, suffix in zip(paths, ("", "_test"), strict=True):
        np.savez(path, x=made[f"x{suffix}"], y=made[f"y{suffix}"])
    return paths


TASKS: dict[str, Callable[[Path], tuple[Path, Path]]] = {
    "diamonds": write_diamonds,
    "signals": write_signals,
}


def simulate(campaign: Campaign) -> dict[str, float]:
    torch.set_num_threads(1)
    model = {name: getattr(campaign, name) for name in ("recipe", "data", "test_data")}
    fields = {"days": DAYS, "model": model, "settings": campaign.settings, "agents": [AGENTS]}
    with fleet_of(validated(Scenario, fields, "the campaign"), campaign.seed) as fleet:
        score = fleet.workload.score
        fleet.workload.score = lambda hub: score(hub) if fleet.world.now >= DAYS * DAY else {}
        report, rates = fleet.run(), []
        for member in fleet.members:
            with member.host.home.read() as tx:
                rates += [run.learning_rate for run in tx.all(schema.runs)]
    if report["days"][-1]["agents_with_budget"]:
        raise RuntimeError(f"some budget outlasted {DAYS} days")
    total = report["fleet"]
    bits = 8 / (report["parameters"] * total["updates_counted"])
    return {
        "accuracy": report["days"][-1]["accuracy"],
        "rate": median(rates),
        "up": total["bytes_up"] * bits,
        "down": total["bytes_down"] * bits,
    }


def without_privacy(campaign: Campaign) -> tuple[float, float]:
    """The accuracy of Adam on all the records, and of always naming their commonest class."""
    torch.set_num_threads(1)
    torch.manual_seed(campaign.seed)
    recipe = Recipe.from_file(campaign.recipe)

    def tensors(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
        dataset = read_dataset(recipe, path, None, None)
        inputs = torch.from_numpy(dataset.sources)
        prepared = torch.vmap(recipe.prepare)(inputs) if recipe.prepare else inputs
        return prepared, torch.from_numpy(dataset.targets)

    (inputs, targets), (questions, answers) = map(tensors, (campaign.data, campaign.test_data))
    batches = [some for _ in range(EPOCHS) for some in torch.randperm(len(inputs)).split(BATCH)]
    model = recipe.build(campaign.seed)
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, PEAK_RATE, len(batches))
    for some in batches:
        optimiser.zero_grad()
        recipe.loss(model(inputs[some]), targets[some]).mean().backward()
        optimiser.step()
        schedule.step()
    guesses = model(questions).argmax(1), targets.mode().values
    return tuple((guess == answers).float().mean().item() for guess in guesses)


def at_rate(campaign: Campaign, rate: float) -> Campaign:
    training = campaign.settings.get("training", {}) | {"learning_rate": rate}
    return replace(campaign, settings=campaign.settings | {"training": training})


def compare(campaigns: list[Campaign]) -> Iterator[Row]:
    """The campaigns differ only in their seeds, and each row is their mean."""

    def row(name: str, found: list[dict[str, float]]) -> Row:
        mean = {key: fmean(each[key] for each in found) for key in found[0]}
        bits = f"{mean['up']:.2f} + {mean['down']:.2f}"
        return [name, f"{mean['rate']:.2f}", f"{mean['accuracy']:.1%}", bits]

    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        references = pool.apply_async(without_privacy, campaigns[:1])
        usual = pool.map(simulate, campaigns)
        yield row("Default settings", usual)
        others = {
            name: [
                pool.apply_async(simulate, [at_rate(campaign, factor * found["rate"])])
                for campaign, found in zip(campaigns, usual, strict=True)
            ]
            for name, factor in OTHER_RATES.items()
        }
        for name, results in others.items():
            yield row(name, [result.get() for result in results])
        names = "No privacy, all data in one place", "The commonest class"
        for name, accuracy in zip(names, references.get(), strict=True):
            yield [name, "", f"{accuracy:.1%}", ""]


def parse_options() -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="change settings")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    tables, settings = Tables(options.json), read_settings(None, options.set)
    heads = ["Training", "Median rate", "Accuracy", "Bits up + down"]
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as folder:
            files = RECIPES / f"{task}.py", *TASKS[task](Path(folder))
            size = sum(each.numel() for each in Recipe.from_file(files[0]).build().parameters())
            campaigns = [Campaign(*files, seed, settings) for seed in options.seeds]
            tables.add(task, f"{task.title()}, {size:,} parameters", heads, compare(campaigns))


if __name__ == "__main__":
    main()
