"""Everything that has fallen due on a node, for the daemon's worker and for a simulation."""

from collections.abc import Callable, Iterator

from edge_agent.agent import deployment, planner
from edge_agent.errors import Failure
from edge_agent.hub import aggregation, attested, holdout, publishing
from edge_agent.hub.holdout import HeldOut
from edge_agent.learning import Learner
from edge_agent.node.home import Home, is_hub, is_relay, is_secure, require_top
from edge_agent.relay import uplink
from edge_agent.worker import runs, trial
from store import models
lazy from edge_agent.secure import summing


def do_due_work(home: Home, make_learner: Callable[[], Learner]) -> Iterator[None]:
    """Yields after each training step."""
    try:
        settle(home, make_learner)
    finally:
        # A model that cannot be tried or deployed is no reason to stop learning.
        with home.read() as tx:
            orders = home.orders.read().orders
            due = not is_hub(tx) and planner.plan(home, tx, orders).start <= orders.anchor.wall
        if due:
            yield from runs.train(home, make_learner, planned=True)


def settle(home: Home, make_learner: Callable[[], Learner]) -> None:
    """Act on what has arrived: a hub closes a round that is due, and an agent tries its model."""
    with home.read() as tx:
        hub, relay = is_hub(tx), is_relay(tx)
        ordered = attested.is_round_ordered(tx)
        untried = not hub and deployment.awaits_trial(home, tx)
    if relay:
        uplink.pass_up(home, HeldOut.of(home, make_learner), forced=False)
    elif ordered:
        attested.obey(home, lambda: aggregate(home, make_learner, forced=True))
    elif hub:
        aggregate(home, make_learner, forced=False)
    elif untried:
        trial.try_newest(home, make_learner)
    else:
        deployment.publish(home)


def aggregate(home: Home, make_learner: Callable[[], Learner], *, forced: bool) -> int | None:
    with home.write() as tx:
        require_top(tx)
        if attested.lacks_key(home, tx):
            raise Failure("only the daemon of an attested hub, and its workers, can read updates")
        if publishing.is_behind_its_agents(tx):
            publishing.republish(home, tx, models.newest(tx).number, "renumbered after a restore")
        close_round = summing.close_round if is_secure(tx) else aggregation.close_round
    number = close_round(home, HeldOut.of(home, make_learner), forced=forced)
    if number is not None:
        score_on_holdout(home, make_learner)
    return number


def roll_back(home: Home, make_learner: Callable[[], Learner], version: int) -> int:
    with home.write() as tx:
        require_top(tx)
        number = publishing.republish(home, tx, version, f"rolled back to version {version}")
        publishing.withdraw(tx, range(version + 1, number))
    score_on_holdout(home, make_learner)
    return number


def score_on_holdout(home: Home, make_learner: Callable[[], Learner]) -> None:
    with home.read() as tx:
        newest = models.newest(tx)
    if newest.score is None and (held_out := HeldOut.of(home, make_learner)):
        found = held_out.newest
        with home.write() as tx:
            holdout.keep_scores(tx, newest.number, found)
