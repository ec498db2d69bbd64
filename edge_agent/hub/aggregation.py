"""Closing a round: screen and judge the buffered updates, and publish what they add up to."""

from collections.abc import Sequence

from edge_agent.hub import (
    alerts,
    combining,
    holdout,
    intake,
    judging,
    publishing,
    rounds,
    withholding,
)
from edge_agent.hub.candidates import Maker
from edge_agent.hub.holdout import HeldOut
from edge_agent.hub.publishing import Optimiser
from edge_agent.hub.screening import Sound
from edge_agent.hub.withholding import Verdict
from edge_agent.node import versions
from edge_agent.node.home import Home
from edge_agent.wording import count
from store import models, schema
from store.transaction import Transaction

_LEFT_OUT = "multi-krum left it out of version {}, as among the furthest from the other agents'"
_WITHHELD = "the version that it would have made failed on the hub's held-out set"
_SUSPICION_OF_A_CULPRIT = 0.5


def close_round(home: Home, held_out: HeldOut | None, *, forced: bool) -> int | None:
    """Returns the new version, if there is one. The caller holds the work lock.

    Updates are read one at a time and outside any write, so memory stays at a few models and the
    daemon goes on serving links.
    """
    with home.read() as tx:
        settings, now = home.settings(tx), home.clock()
        closing = rounds.current(tx, settings.aggregation, now)
        if not closing.updates or closing.is_short or (closing.closes_at > now.wall and not forced):
            return None
    closing, sound = judging.admit(home, held_out, closing)
    return publish_round(home, held_out, closing, sound) if sound else None


def publish_round(
    home: Home, held_out: HeldOut | None, closing: rounds.Round, sound: Sequence[Sound]
) -> int | None:
    with home.read() as tx:
        settings, now = home.settings(tx), home.clock()
        newest, layout = models.newest(tx), versions.layout_of(tx)
    longest = combining.longest_norm(home, settings, sound, layout.parameters)
    with home.read() as tx:
        aggregation = rounds.in_force(tx, settings.aggregation)
        settings = settings.model_copy(update={"aggregation": aggregation})
        start = versions.load(tx, newest), Optimiser.of(tx, newest, home.guest)
        fleet = closing.weights(settings.aggregation)
        taper = rounds.taper(tx, closing, settings, now)
    maker = Maker(home, settings, *start, fleet, longest, taper)
    if held_out and settings.aggregation.judge:
        verdict = withholding.vet(maker, held_out, sound)
    else:
        verdict = Verdict(maker.of(sound))
    del maker, start  # Publishing needs the memory.

    with home.write() as tx:
        if not _still_buffered(tx, sound):
            return None
        rounds.note_size(tx, closing)
        if verdict.fault:
            _withhold(home, tx, verdict, sound)
        kept = [each for each in sound if each.update.peer_id not in verdict.culprits]
        return _publish(home, tx, verdict, kept)


def _still_buffered(tx: Transaction, sound: Sequence[Sound]) -> bool:
    """If not, an agent was revoked meanwhile, and the round is still due without it."""
    return all(tx.get(schema.updates, id=each.update.id).state == intake.BUFFERED for each in sound)


def _withhold(home: Home, tx: Transaction, verdict: Verdict, sound: Sequence[Sound]) -> None:
    names = sorted(tx.get(schema.peers, node_id=peer_id).name for peer_id in verdict.culprits)
    without = f"the updates of {', '.join(names)}" if names else "the momentum of earlier rounds"
    news = f"a version was withheld, because {verdict.fault}. Learning goes on without {without}"
    alerts.add(home, tx, alerts.Kind.WITHHELD, news)
    for each in sound:
        if each.update.peer_id in verdict.culprits:
            intake.conclude(home, tx, each.update, "refused", _WITHHELD)
    # Where effects cannot be measured, an agent could never earn its way back.
    measured = (tx.get(schema.updates, id=each.update.id) for each in sound)
    judged = {update.peer_id for update in measured if update.effect is not None}
    for peer_id in sorted(verdict.culprits & judged):
        judging.suspect(home, tx, peer_id, _SUSPICION_OF_A_CULPRIT)


def _publish(home: Home, tx: Transaction, verdict: Verdict, sound: Sequence[Sound]) -> int | None:
    """With too few agents left for the rule, their updates wait for the next round."""
    if (made := verdict.candidate) is None:
        return None
    agents = len({each.update.peer_id for each in sound} - made.left_out)
    note = count(agents, "agent")
    number = publishing.publish(home, tx, made.point, made.optimiser, made.cycles, note)
    if verdict.scores:
        holdout.keep_scores(tx, number, verdict.scores)
    for each in sound:
        if each.update.peer_id in made.left_out:
            # A refusal frees its agent to train again. This one comes only with a new version,
            # on which the agent would have trained anyway, so it costs no extra budget.
            reason = _LEFT_OUT.format(number)
            intake.conclude(home, tx, each.update, "refused", reason, staleness=each.staleness)
        else:
            counted = {"counted_in": number, "staleness": each.staleness}
            intake.conclude(home, tx, each.update, "counted", "", **counted)
    return number
