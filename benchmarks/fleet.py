"""Accuracy and bytes on the fleet task, for any recipe, settings and size of fleet."""

import argparse
import statistics
from pathlib import Path

from fleet_task import Campaign, read_settings, run_all


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--agents", type=int, nargs="+", default=[10])
    parser.add_argument("--recipe", type=Path, default=Campaign.recipe)
    parser.add_argument("--config", type=Path, help="settings in place of the defaults")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="change settings")
    parser.add_argument("--lockstep", action="store_true", help="one shared window, never missed")
    parser.add_argument("--holdout", action="store_true", help="give the hub 1,000 test images")
    parser.add_argument("--tuning", action="store_true", help="score on training images, not test")
    options = parser.parse_args()

    settings = read_settings(options.config, options.set)
    flags = {name: getattr(options, name) for name in ("lockstep", "holdout", "tuning")}
    campaigns = [
        Campaign(f"{agents} agents", seed, settings, options.recipe, agents, **flags)
        for agents in options.agents
        for seed in options.seeds
    ]
    accuracies = []
    for found in run_all(campaigns):
        accuracies.append(found["accuracy"])
        print(
            f"{found['name']}, seed {found['seed']}: accuracy {found['accuracy']:.1%}, "
            f"ε {found['epsilon']:.2f}, {found['updates']} updates, {found['bits_up']:.2f} + "
            f"{found['bits_down']:.2f} bits a parameter a round on the air"
        )
        if shares := found["bits_up_in_key_shares"]:
            print(f"  key shares are {shares:.2f} of the bits up")
        print("  every fourth day:", *(f"{each:.1%}" for each in found["by_day"]), flush=True)
        for message in found["messages"]:
            print("  alert:", message)
    print(f"mean accuracy {statistics.fmean(accuracies):.1%}")


if __name__ == "__main__":
    main()
