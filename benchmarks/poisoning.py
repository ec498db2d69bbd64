"""The fleet task on default settings, with two of its ten agents sending bad updates."""

import argparse
import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from fleet_task import Campaign, run_all

from edge_agent.hub import enrol
from edge_agent.simulator.fleet import Fleet
from scheduler.units import DAY

BAD_AGENTS = 2
ATTACKS = ("sign flip", "times ten", "reversed", "flipped labels")


class BadDescent:
    def __init__(self, honest, attack: str, downhill) -> None:
        self.step = honest.step
        self._honest, self._attack, self._downhill = honest, attack, downhill

    def change(self) -> np.ndarray:
        change = self._honest.change()
        if self._attack != "reversed":
            return change * np.float32(-1 if self._attack == "sign flip" else 10)
        # All of an honest update's length, noise included, is spent on going uphill.
        uphill = -self._downhill()
        return uphill * np.float32(np.linalg.norm(change) / np.linalg.norm(uphill))


def corrupt(attack: str, from_day: float, fleet: Fleet) -> None:
    for member in fleet.members[:BAD_AGENTS]:
        learner = fleet.workload.learner(member.host.home)
        fleet.world.at(from_day * DAY, partial(turn_bad, learner, attack))


def turn_bad(learner, attack: str) -> None:
    descend = learner.descend
    if attack == "flipped labels":
        honest_examine = learner.examine

        def examine(stocks):
            route, honest = honest_examine(stocks)

            def add_clipped_sum(total, inputs, targets, norm):
                honest.add_clipped_sum(total, inputs, 9 - targets, norm)

            return route, SimpleNamespace(add_clipped_sum=add_clipped_sum)

        learner.examine = examine
        return

    def bad_descend(run, rates, base, progress):
        ((stock, _),) = rates
        sample = np.arange(0, stock.size, max(1, stock.size // 1000))
        downhill = partial(learner.downhill, base, stock, sample, run.clip_norm)
        return BadDescent(descend(run, rates, base, progress), attack, downhill)

    learner.descend = bad_descend


def remove(fleet: Fleet) -> None:
    for member in fleet.members[:BAD_AGENTS]:
        enrol.revoke(fleet.hub.home, member.host.name)
        member.revoked = True
        with member.host.home.write() as tx:
            tx.set_fact("paused", True)


def campaigns(seed: int) -> list[Campaign]:
    case = partial(Campaign, seed=seed, holdout=True)
    return [
        case("no bad agent"),
        case("no bad agent, undefended", holdout=False),
        case("the two absent", meddle=remove),
        *(case(each, meddle=partial(corrupt, each, 0)) for each in ATTACKS),
        *(case(f"{each}, from day 6", meddle=partial(corrupt, each, 6)) for each in ATTACKS),
        *(
            case(f"{each}, undefended", holdout=False, meddle=partial(corrupt, each, 0))
            for each in ATTACKS
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", nargs="+", metavar="NAME", help="rows, as they are printed")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()

    chosen = [each for seed in options.seeds for each in campaigns(seed)]
    results = []
    for found in run_all(each for each in chosen if each.name in (options.only or [each.name])):
        results.append(found)
        bad, honest = sum(found["refused"][:BAD_AGENTS]), sum(found["refused"][BAD_AGENTS:])
        print(
            f"{found['name']:30} seed {found['seed']}  {found['accuracy']:.1%}  refused: {bad} "
            f"from the two, {honest} from the others  alerts: {found['alerts']}",
            flush=True,
        )
        if options.json:
            options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
