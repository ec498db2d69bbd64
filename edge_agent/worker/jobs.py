"""The jobs that a worker process can be asked for, by name. Arguments and results are JSON."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from edge_agent.errors import Refused
from edge_agent.hub import alerts, attested, rounds
from edge_agent.hub.holdout import HeldOut
from edge_agent.node.home import Home, is_hub, is_relay, require_hub
from edge_agent.node.locks import locked
from edge_agent.relay import uplink
from edge_agent.tiers import Tier
from edge_agent.worker import due, runs, trial
from store import models, schema
from store.models import Slot
lazy from edge_agent.secure import progress
lazy from edge_agent.training.learner import RecipeLearner
lazy from edge_agent.worker import recipes
lazy from edge_agent.worker.check import check


class Jobs:
    """Those that change models or spend budget take the work lock, so they run one at a time."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._learner = late_learner(home)

    def _alone(self) -> AbstractContextManager[None]:
        self._home.paths.require_node()
        return locked(self._home.paths.work)

    def due(self) -> None:
        with self._alone():
            for _ in due.do_due_work(self._home, self._learner):
                pass

    def train(self) -> Any:
        with self._alone():
            return runs.to_the_end(runs.train(self._home, self._learner, planned=False))

    def after_courier(self) -> str:
        """What a daemon would do with the bundles just taken in, short of training."""
        with self._home.read() as tx:
            if attested.lacks_key(self._home, tx):
                return "Only the daemon can read them. `hub aggregate` has it close the round now."
        with self._alone():
            due.settle(self._home, self._learner)
        with self._home.read() as tx:
            held = models.numbers(tx)
            if is_relay(tx):
                return (
                    f"The newest version is {held[Slot.GLOBAL]}. `courier export` passes it all on."
                )
            if is_hub(tx):
                return f"The newest version is {held[Slot.GLOBAL]}. `courier export` sends it back."
        return f"The newest version is {held[Slot.GLOBAL]}, and {held[Slot.DEPLOYED]} is deployed."

    def aggregate(self) -> int | None:
        with self._home.read() as tx:
            require_hub(tx)
            by_daemon = attested.lacks_key(self._home, tx)
        with nullcontext() if by_daemon else self._alone():
            with self._home.read() as tx:
                earlier = tx.find(schema.alerts, kind=alerts.Kind.WITHHELD)
            if by_daemon:
                number = attested.order_round(self._home)
            else:
                number = due.aggregate(self._home, self._learner, forced=True)
        if number is None:
            with self._home.read() as tx:
                if (withheld := tx.find(schema.alerts, kind=alerts.Kind.WITHHELD)) != earlier:
                    raise Refused(withheld and withheld.message)
                if waits := progress.summary(self._home, tx):
                    raise Refused(f"nothing was published: {'; '.join(waits)}")
                settings = self._home.settings(tx).aggregation
                waiting = rounds.current(tx, settings, self._home.clock())
            if waiting.is_short:
                raise Refused(f"nothing was published: the round {waiting.waits_for}")
        return number

    def pass_up(self) -> list[int]:
        with self._alone():
            return uplink.pass_up(self._home, HeldOut.of(self._home, self._learner), forced=True)

    def roll_back(self, version: int) -> int:
        with self._alone():
            return due.roll_back(self._home, self._learner, version)

    def deploy(self, force: bool) -> int:
        with self._alone():
            return trial.try_newest(self._home, self._learner, ordered=True, force=force)

    def found(self, recipe: str, settings: Any, label: str | None, **paths: str | None) -> Any:
        given: dict[str, Any] = {name: Path(path) for name, path in paths.items() if path}
        return recipes.found(self._home, Path(recipe), settings, label=label, **given)

    def join(self, grant: str, recipe: str, hub: str | None) -> Any:
        with self._alone():
            return recipes.join(self._home, Path(grant), Path(recipe), hub)

    def add_data(self, path: str, tier: str | None, label: str | None) -> Any:
        stated = None if tier is None else Tier(tier)
        return recipes.add_data(self._home, self._learner(), Path(path), stated, label)

    def evaluate(self, path: str, slot: str, label: str | None) -> Any:
        return recipes.evaluate(self._home, self._learner(), Path(path), Slot(slot), label)

    def check(self) -> Any:
        return check(self._home, self._learner())


def late_learner(home: Home) -> Callable[[], RecipeLearner]:
    """Made once, and only if asked for: torch takes seconds, and a hub's usual round needs none."""
    return cache(lambda: recipes.learner_of(home))
