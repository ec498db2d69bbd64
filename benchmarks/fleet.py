"""The fleet task: Fashion-MNIST over ten agents with staggered windows, at ε = 3.

It runs in the simulator, so training, codec, link and hub are the product's own. Needs Debian's
dataset-fashion-mnist, or --data pointing at the four original files.
"""

import argparse
import gzip
import statistics
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import torch

from edge_agent.settings import validated
from edge_agent.simulator.fleet import fleet_of
from edge_agent.simulator.scenario import Scenario

CONFIGS = Path(__file__).parents[1] / "configs"
RUNS = 40
FLOAT32_BITS = 64


def read_idx(folder: Path, prefix: str) -> dict[str, np.ndarray]:
    def values(name: str, header: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    return {"x": values("images-idx3", 16).reshape(-1, 28, 28), "y": values("labels-idx1", 8)}


def scenario(folder: Path, settings: dict) -> Scenario:
    files = {"data": folder / "train.npz", "test_data": folder / "test.npz"}
    agents = {
        "count": 10,
        "tier": "secret",
        "windows": [{"length": "20m", "every": "12h", "rate": "9.6kbit"}],
        "link": {"round_trip": "1.5s", "missed_windows": 0.2},
    }
    model = {"recipe": CONFIGS / "recipes" / "fashion.py", "dirichlet": 1.0, **files}
    fields = {"days": 32, "model": model, "settings": settings, "agents": [agents]}
    return validated(Scenario, fields, "the fleet task")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--defaults", action="store_true", help="in place of configs/fashion.toml")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="change settings")
    parser.add_argument("--tuning", action="store_true", help="score on training images, not test")
    options = parser.parse_args()

    torch.set_num_threads(1)
    settings = {} if options.defaults else tomllib.loads((CONFIGS / "fashion.toml").read_text())
    for section, values in tomllib.loads("\n".join(options.set)).items():
        settings.setdefault(section, {}).update(values)
    settings.setdefault("privacy", {}).setdefault("runs_per_record", RUNS)
    train, test = read_idx(options.data, "train"), read_idx(options.data, "t10k")
    if options.tuning:
        test = {name: values[:10_000] for name, values in train.items()}

    accuracies = []
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder) / "train.npz", **train)
        np.savez(Path(folder) / "test.npz", **test)
        for seed in options.seeds:
            with fleet_of(scenario(Path(folder), settings), seed) as fleet:
                report = fleet.run()
            total, days = report["fleet"], report["days"]
            per_round = 8 / (report["parameters"] * total["updates_counted"])
            up, down = total["bytes_up"] * per_round, total["bytes_down"] * per_round
            accuracies.append(days[-1]["accuracy"])
            print(
                f"seed {seed}: accuracy {accuracies[-1]:.1%}, ε {total['epsilon_spent']:.2f}, "
                f"{total['updates_counted']} updates, {up:.2f} + {down:.2f} bits a parameter a "
                f"round on the air, {FLOAT32_BITS / (up + down):.1f} times fewer than float32"
            )
            print(
                "  every fourth day:", *(f"{day['accuracy']:.1%}" for day in days[::4]), flush=True
            )
    print(f"mean accuracy {statistics.fmean(accuracies):.1%}")


if __name__ == "__main__":
    main()
