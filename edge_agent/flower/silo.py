"""What a hub gives Flower, and takes from it.

The hub goes on closing rounds of its own, so its checks apply and its fleet never waits for
Flower. It remembers the weights that Flower has accounted for. The way from there to its own is
what it owes: that is given once, and is carried over on to each result until then.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from edge_agent.codec.lattice import Point
from edge_agent.codec.uplink import FURTHEST, Floats
from edge_agent.errors import BadInput
from edge_agent.flower import arrays
from edge_agent.flower.arrays import Arrays
from edge_agent.flower.permission import require_ungated_hub
from edge_agent.hub import alerts, publishing, rounds
from edge_agent.hub.holdout import HeldOut
from edge_agent.hub.publishing import Optimiser
from edge_agent.hub.vetting import Standard
from edge_agent.learning import Learner
from edge_agent.node import versions
from edge_agent.node.home import Home
from edge_agent.node.locks import locked
from edge_agent.worker import due
from store import fleet, models, schema
from store.transaction import Transaction


@dataclass(frozen=True)
class Account:
    """`result` is Flower's latest model. Flower has had the updates in versions up to `given`."""

    result: Floats
    accounted: Floats
    given: int

    @classmethod
    def load(cls, tx: Transaction) -> Account | None:
        if (kept := tx.fact("flower")) is None:
            return None
        result, accounted = np.frombuffer(tx.blob(kept[0]), "<f4").reshape(2, -1)
        return cls(result, accounted, kept[1])

    def save(self, tx: Transaction) -> None:
        tx.drop_blob(tx.fact("flower", [None])[0])
        both = np.concatenate([self.result, self.accounted]).astype("<f4", copy=False)
        tx.set_fact("flower", [tx.add_blob(both.tobytes()), self.given])


def take_result(home: Home, make_learner: Callable[[], Learner], model: Arrays) -> None:
    with _visit(home):
        _take(home, make_learner, model)


def contribute(
    home: Home, make_learner: Callable[[], Learner], model: Arrays
) -> tuple[Arrays, int]:
    """Flower's model plus what it is owed, and the records behind that, which are 0 if none."""
    with _visit(home):
        due.aggregate(home, make_learner, forced=True)
        weights = _take(home, make_learner, model)
        with home.write() as tx:
            account = Account.load(tx)
            assert account
            if not (records := _records_since(tx, account.given)):
                return model, 0
            own, newest = _own_weights(home, tx), models.newest(tx).number
            # Noted before the reply leaves: one that is lost is better than one counted twice.
            replace(account, accounted=own, given=newest).save(tx)
            home.log(tx, "flower", f"gave Flower the change up to version {newest}")
            layout = versions.layout_of(tx)
        return arrays.with_weights(layout, weights + (own - account.accounted), model), records


@contextmanager
def _visit(home: Home) -> Iterator[None]:
    require_ungated_hub(home)
    try:
        with locked(home.paths.work):
            yield
    finally:
        home.paths.ring()


def _take(home: Home, make_learner: Callable[[], Learner], model: Arrays) -> Floats:
    """Publish Flower's model if it is news, and return its weights."""
    with home.read() as tx:
        result = arrays.flatten(versions.layout_of(tx), versions.frozen_of(tx), model)
        account, newest = Account.load(tx), models.newest(tx)
        # A round in which no silo had anything to give still rounds the last bits.
        if account and np.allclose(result, account.result, rtol=1e-5, atol=1e-9):
            return result
        held, own = versions.load(tx, newest), _own_weights(home, tx)
        optimiser, given = Optimiser.of(tx, newest), account.given if account else -1
        # Where Flower starts afresh, what this hub has learned is its contribution, and is kept.
        starts = _is_own_version(tx, held, result) or (not account and _records_since(tx, given))

    shift = result - (account.accounted if account else own)
    point = Point.nearest(held.layout, held.steps, own + shift)
    if not starts and np.abs(point.integers).max() >= FURTHEST:
        raise BadInput("Flower's model has values far too large for this fleet's lattice")
    fault = None if starts else _fault(home, make_learner, point)
    with home.write() as tx:
        if fault:
            Account(result, account.accounted if account else own, given).save(tx)
            alerts.add(
                home, tx, alerts.Kind.WITHHELD, f"Flower's result was withheld, because {fault}"
            )
            return result
        Account(result, result, given).save(tx)
        if not starts:
            moved = replace(optimiser, master=optimiser.master + shift)
            publishing.publish(home, tx, point, moved, 0.0, "Flower's result")
    if not starts:
        due.score_on_holdout(home, make_learner)
    return result


def _fault(home: Home, make_learner: Callable[[], Learner], point: Point) -> str | None:
    with home.read() as tx:
        judged = home.settings(tx).aggregation.judge
    if judged and (held_out := HeldOut.of(home, make_learner)):
        return Standard.of(held_out).fault(held_out.score(point.weights()))
    return None


def _own_weights(home: Home, tx: Transaction) -> Floats:
    """The newest version before its rounding, so that no rounding error is ever passed on."""
    look_ahead = home.settings(tx).aggregation.look_ahead
    return Optimiser.of(tx, models.newest(tx)).ahead(look_ahead)


def _is_own_version(tx: Transaction, held: Point, weights: Floats) -> bool:
    """Whether these came from `model export`."""
    point = Point.nearest(held.layout, held.steps, weights)
    exact = np.array_equal(point.weights(), weights)
    return exact and tx.find(schema.versions, digest=point.digest()) is not None


def _records_since(tx: Transaction, version: int) -> int:
    """Capped as in a round, or one agent's claim could take over the federation."""
    if not (counted := fleet.counted_since(tx, version)):
        return 0
    caps = rounds.capped_records(tx.all(schema.members), counted)
    return max(1, round(sum(min(each.records, caps[each.peer_id]) for each in counted)))
