"""The fleet task: Fashion-MNIST over ten agents with staggered windows, at ε = 3.

It runs in the simulator, so training, codec, link and hub are the product's own. Needs Debian's
dataset-fashion-mnist, or FASHION_MNIST naming a folder with the four original files.
"""

import gzip
import multiprocessing
import os
import tempfile
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from edge_agent.node import messages
from edge_agent.secure import protocol
from edge_agent.settings import validated
from edge_agent.simulator.fleet import Fleet, fleet_of
from edge_agent.simulator.scenario import Scenario
from scheduler.units import DAY
from store import schema

CONFIGS = Path(__file__).parents[1] / "configs"
IMAGES = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
RUNS, DAYS = 40, 32
HELD_OUT = 1000


@dataclass(frozen=True)
class Campaign:
    """`meddle` changes the fleet before it runs. `tuning` scores on training images."""

    name: str
    seed: int = 0
    settings: dict = field(default_factory=dict)
    recipe: Path = CONFIGS / "recipes" / "fashion.py"
    agents: int = 10
    lockstep: bool = False
    holdout: bool = False
    tuning: bool = False
    rate: str = "9.6kbit"
    meddle: Callable[[Fleet], None] | None = None


def read_settings(file: Path | None, changes: Iterable[str] = ()) -> dict:
    settings = tomllib.loads(file.read_text()) if file else {}
    for section, values in tomllib.loads("\n".join(changes)).items():
        settings.setdefault(section, {}).update(values)
    return settings


def run_all(campaigns: Iterable[Campaign]) -> Iterator[dict]:
    """One campaign on each core, in order. Each has a new process, since some meddle."""
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.get_context("spawn").Pool(cores, maxtasksperchild=1) as pool:
        yield from pool.imap(run, campaigns)


def run(campaign: Campaign) -> dict:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        scenario = _scenario(campaign, _write_images(Path(folder), campaign.tuning))
        with fleet_of(scenario, campaign.seed) as fleet:
            for member in fleet.members:
                _skip_trials(member.host.make_learner())
            _score_every_fourth_day(fleet)
            if campaign.meddle:
                campaign.meddle(fleet)
            shares = _count_key_shares()
            report = fleet.run()
            with fleet.hub.home.read() as tx:
                alerts = tx.all(schema.alerts)
    total, days = report["fleet"], report["days"]
    bits = 8 / (report["parameters"] * total["updates_counted"])
    return {
        "name": campaign.name,
        "seed": campaign.seed,
        "parameters": report["parameters"],
        "accuracy": days[-1]["accuracy"],
        "by_day": [day["accuracy"] for day in days if "accuracy" in day],
        "epsilon": total["epsilon_spent"],
        "updates": total["updates_counted"],
        "bits_up": total["bytes_up"] * bits,
        "bits_up_in_key_shares": sum(shares) * bits,
        "bits_down": total["bytes_down"] * bits,
        "refused": [agent["updates_refused"] for agent in report["agents"]],
        "alerts": dict(Counter(alert.kind for alert in alerts)),
        "messages": [alert.message for alert in alerts],
    }


def read_images(prefix: str) -> dict[str, np.ndarray]:
    def values(name: str, header: int) -> np.ndarray:
        data = gzip.decompress((IMAGES / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    return {"x": values("images-idx3", 16).reshape(-1, 28, 28), "y": values("labels-idx1", 8)}


def _write_images(folder: Path, tuning: bool) -> dict[str, Path]:
    """The first test images are the hub's held-out set, and are never scored on."""
    train, test = read_images("train"), read_images("t10k")
    parts = {
        "data": (train, slice(None)),
        "holdout": (test, slice(HELD_OUT)),
        "test_data": (train, slice(9000)) if tuning else (test, slice(HELD_OUT, None)),
    }
    for name, (images, part) in parts.items():
        np.savez(folder / name, x=images["x"][part], y=images["y"][part])
    return {name: folder / f"{name}.npz" for name in parts}


def _scenario(campaign: Campaign, files: dict[str, Path]) -> Scenario:
    window = {"length": "20m", "every": "12h", "rate": campaign.rate}
    agents = {
        "count": campaign.agents,
        "tier": "secret",
        "windows": [window | {"staggered": not campaign.lockstep}],
        "link": {"round_trip": "1.5s", "missed_windows": 0 if campaign.lockstep else 0.2},
    }
    model = {"recipe": campaign.recipe, "dirichlet": 1.0, **files}
    if not campaign.holdout:
        del model["holdout"]
    settings = dict(campaign.settings)
    settings["privacy"] = {"runs_per_record": RUNS} | settings.get("privacy", {})
    if campaign.lockstep:
        settings["aggregation"] = {"rounds": "synchronous"} | settings.get("aggregation", {})
    fields = {"days": DAYS, "model": model, "settings": settings, "agents": [agents]}
    return validated(Scenario, fields, "the fleet task")


def _skip_trials(learner) -> None:
    """An agent's trial of each model takes a third of the time, and nothing here depends on it."""
    score = learner.score
    learner.score = lambda values, stocks, most: score(values, [], most)


def _count_key_shares() -> list[int]:
    """Fills with the bytes of each upload's envelopes and hashes, and of each release."""
    sizes, mask, release = [], protocol.mask, protocol.release

    def counted_mask(*arguments):
        payload, masking = mask(*arguments)
        sizes.append(len(messages.encode(masking)))
        return payload, masking

    def counted_release(*arguments):
        released = release(*arguments)
        sizes.extend(map(len, released))
        return released

    protocol.mask, protocol.release = counted_mask, counted_release
    return sizes


def _score_every_fourth_day(fleet: Fleet) -> None:
    score = fleet.workload.score
    fleet.workload.score = lambda hub: {} if fleet.world.now % (4 * DAY) else score(hub)
