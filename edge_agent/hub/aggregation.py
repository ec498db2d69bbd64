"""Closing a round: check, clip and weigh the buffered updates, and publish what they add up to."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from edge_agent import rates
from edge_agent.codec import uplink
from edge_agent.codec.lattice import Point
from edge_agent.codec.uplink import Floats
from edge_agent.errors import BadInput, Failure
from edge_agent.hub import intake, publishing, rounds, rules
from edge_agent.hub.publishing import Optimiser
from edge_agent.node import messages, versions
from edge_agent.node.home import Home
from edge_agent.settings import Aggregation, Settings
from store import models, schema
from store.transaction import Row

_NORMS_REMEMBERED = 50
_LONGEST_NORM = 3  # times the median
_LEFT_OUT = "multi-krum left it out of version {}, as among the furthest from the other agents'"


@dataclass(frozen=True)
class _Sound:
    update: Row
    staleness: float
    norm: float


def close_round(home: Home, *, forced: bool) -> int | None:
    """Returns the new version, if there is one. The caller holds the work lock.

    Updates are read one at a time and outside any write, so memory stays at a few models and the
    daemon goes on serving links.
    """
    with home.read() as tx:
        settings, now = home.settings(tx), home.clock()
        closing = rounds.current(tx, settings.aggregation, now)
        if not closing.updates or closing.is_short or (closing.closes_at > now.wall and not forced):
            return None
        newest, layout = models.newest(tx), versions.layout_of(tx)
        optimiser, steps = Optimiser.of(tx, newest), versions.load(tx, newest).steps
        taper = rounds.taper(tx, closing, settings, now)
        recent = tx.latest(schema.updates, _NORMS_REMEMBERED, state="counted")

    examined = (_examine(home, update, newest, layout.parameters) for update in closing.updates)
    sound = [each for each in examined if each is not None]
    contributors = dict.fromkeys(each.update.peer_id for each in sound)
    if len(contributors) < settings.aggregation.fewest_agents:
        return None  # The unsound have left the buffer, so the round is no longer due.
    longest = _longest_norm(settings, recent, sound, layout.parameters)
    fleet = closing.weights(settings.aggregation)
    # An agent that is left out has still had its turn in the cycle.
    cycles = sum(fleet[peer_id] for peer_id in contributors)
    shares = {peer_id: fleet[peer_id] / cycles for peer_id in contributors}
    left_out: set[bytes] = set()
    if settings.aggregation.rule == "mean":
        change = _mean(home, sound, shares, longest, layout.parameters)
    else:
        change, left_out = _robust(
            home, settings.aggregation, sound, shares, longest, layout.parameters
        )
    optimiser = optimiser.after(np.float32(taper) * change, cycles, settings.aggregation.momentum)
    point = Point.nearest(layout, steps, optimiser.ahead(settings.aggregation.look_ahead))

    with home.write() as tx:
        if any(
            tx.get(schema.updates, id=each.update.id).state != intake.BUFFERED for each in sound
        ):
            return None  # An agent was revoked meanwhile; the round is still due without it.
        agents = len(contributors) - len(left_out)
        note = f"{agents} agent{'s' * (agents != 1)}"
        number = publishing.publish(home, tx, point, optimiser, cycles, note)
        for each in sound:
            measures = {"staleness": each.staleness, "norm": each.norm}
            if each.update.peer_id in left_out:
                # A refusal frees its agent to train again. This one comes only with a new version,
                # on which the agent would have trained anyway, so it costs no extra budget.
                reason = _LEFT_OUT.format(number)
                intake.conclude(home, tx, each.update, "refused", reason, **measures)
            else:
                intake.conclude(home, tx, each.update, "counted", "", counted_in=number, **measures)
    return number


def _examine(home: Home, update: Row, newest: Row, parameters: int) -> _Sound | None:
    with home.read() as tx:
        base = tx.get(schema.versions, number=update.base_version)
    staleness = newest.cycle - base.cycle
    if base.withdrawn:
        state, reason = "expired", f"its base, version {base.number}, was rolled back"
    elif staleness > rounds.OLDEST_CYCLES + 1e-9:
        state, reason = "expired", f"it was {staleness:.0f} fleet cycles old"
    else:
        try:
            values = _values(home, update, parameters)
            with np.errstate(over="ignore"):
                norm = float(np.linalg.norm(values))
            if np.isfinite(norm):
                return _Sound(update, staleness, norm)
            state, reason = "refused", "its values are not finite"
        except BadInput as fault:
            state, reason = "refused", str(fault)
    with home.write() as tx:
        if current := tx.find(schema.updates, id=update.id, state=intake.BUFFERED):
            intake.conclude(home, tx, current, state, reason, staleness=staleness)
    return None


def _longest_norm(
    settings: Settings, recent: Sequence[Row], sound: list[_Sound], parameters: int
) -> float:
    """The norm to which updates are clipped."""
    seen = [(update.peer_id, update.norm) for update in recent]
    seen += [(each.update.peer_id, each.norm) for each in sound]
    if settings.aggregation.rule == "mean":
        usual: float = median_low(norm for _, norm in seen)
    else:
        # One say an agent, or a flood of tiny updates from one would clip all others to nothing.
        norms: dict[bytes, list[float]] = {}
        for peer_id, norm in seen:
            norms.setdefault(peer_id, []).append(norm)
        usual = median_low(map(median_low, norms.values()))
    longest = rates.longest_update(settings, parameters)
    return min(longest, _LONGEST_NORM * usual or longest)


def _robust(
    home: Home,
    settings: Aggregation,
    sound: list[_Sound],
    shares: dict[bytes, float],
    longest: float,
    parameters: int,
) -> tuple[Floats, set[bytes]]:
    """The round's update by a robust rule, and the agents that the rule left out."""
    agents = list(shares)
    own: dict[bytes, list[_Sound]] = {peer_id: [] for peer_id in agents}
    for each in sound:
        own[each.update.peer_id].append(each)
    rows = (_mean(home, own[peer_id], {peer_id: 1.0}, longest, parameters) for peer_id in agents)
    try:
        # In the home, since the system's temporary folder is often in memory. It has no name, so
        # a crash leaves nothing behind.
        with tempfile.TemporaryFile(dir=home.paths.folder) as file:
            contributions = rules.Contributions(file, rows)
            change, left_out = rules.combine(settings, contributions, list(shares.values()))
    except OSError as error:
        room = f"{4 * parameters * len(agents):,} bytes in {home.paths.folder}"
        raise Failure(f"{settings.rule} needs {room} for this round: {error.strerror}") from error
    return change, {agents[row] for row in left_out}


def _mean(
    home: Home, sound: list[_Sound], shares: dict[bytes, float], longest: float, parameters: int
) -> Floats:
    """Clipped and discounted updates, averaged by records within an agent and by shares across."""
    records: Counter[bytes] = Counter()
    for each in sound:
        records[each.update.peer_id] += each.update.records
    total = np.zeros(parameters, np.float32)
    for each in sound:
        peer_id = each.update.peer_id
        # Staleness is left out of the divisor, or a lone old update would count in full.
        share = shares[peer_id] * each.update.records / records[peer_id]
        scale = share * rounds.freshness(each.staleness) * longest / max(each.norm, longest)
        total += np.float32(scale) * _values(home, each.update, parameters)
    return total


def _values(home: Home, update: Row, parameters: int) -> Floats:
    with home.read() as tx:
        blob_id = tx.get(schema.updates, id=update.id).blob_id
        if blob_id is None:
            return np.zeros(parameters, np.float32)  # Set aside meanwhile, which the commit sees.
        body = messages.decode(messages.Update, tx.blob(blob_id))
    with np.errstate(over="ignore", invalid="ignore"):
        return uplink.restore(body.step, body.payload, parameters)
