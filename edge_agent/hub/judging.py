"""Judging each agent over time, and setting aside the updates of those that do harm.

One update says little under DP noise, so the evidence adds up as a CUSUM (Page, 1954): suspicion
rises with harm beyond chance, and falls otherwise. At 1 an agent is distrusted. Its updates are
still measured, and it is trusted again once they have helped for long enough to bring that to 0.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from edge_agent.hub import alerts, combining, effects, history, intake, screening
from edge_agent.hub.holdout import HeldOut
from edge_agent.hub.rounds import Round
from edge_agent.hub.screening import Sound
from edge_agent.node import memory, versions
from edge_agent.node.home import Home
from edge_agent.settings import Settings
from store import models, schema
from store.transaction import Row, Transaction

# In standard errors. The held-out sample's error is the same each round, so it must not add up.
_CHANCE, _LEAST_CHANCE, _ENOUGH = 2.0, 0.5, 4.0
_UPDATES_COMPARED = 20
_MOST_SUSPICION, _MOST_FORGIVEN = 2.0, 0.5
_SET_ASIDE = "the hub distrusts this agent, whose updates did harm on its held-out set"


def admit(home: Home, held_out: HeldOut | None, closing: Round) -> tuple[Round, list[Sound]]:
    """A round with only the updates that may count. The others leave the buffer with a reason."""
    with home.read() as tx:
        settings, newest = home.settings(tx), models.newest(tx)
        parameters = versions.layout_of(tx).parameters
    sound = screening.screen(home, closing.updates, newest, parameters)
    sound = _review(home, settings, held_out, sound, parameters)
    with home.read() as tx:
        distrusted = {each.peer_id for each in tx.all(schema.members) if each.distrusted_at}
    active = [member for member in closing.active if member.peer_id not in distrusted]
    return replace(closing, updates=[each.update for each in sound], active=active), sound


def _review(
    home: Home,
    settings: Settings,
    held_out: HeldOut | None,
    sound: Sequence[Sound],
    parameters: int,
) -> list[Sound]:
    """Each update is measured once, however often its round fails to close."""
    aggregation, judged = settings.aggregation, bool(held_out and settings.aggregation.judge)
    cosines, found, gap = {}, {}, None
    if fresh := [each for each in sound if each.update.variance is None]:
        cosines = history.cosines(home, sound, parameters)
        wanted = held_out and (judged or aggregation.weights == "quality")
        if held_out and wanted and not (gap := effects.gap(held_out)):
            found = effects.measure(home, held_out, fresh, settings.training.clip_norm, parameters)
            memory.release(parameters)

    with home.write() as tx:
        if gap and not tx.find(schema.alerts, kind=alerts.Kind.UNJUDGED):
            alerts.add(home, tx, alerts.Kind.UNJUDGED, gap)
        if not judged and any(each.distrusted_at for each in tx.all(schema.members)):
            tx.update(schema.members, {}, suspicion=None, distrusted_at=None)
        chance = _chance(tx)
        for each in fresh:
            effect, peer_id = found.get(each.update.id), each.update.peer_id
            _record(home, tx, each, cosines.get(each.update.id), effect, parameters)
            if judged and effect is not None:
                allowed = chance if _member(tx, peer_id).distrusted_at is None else 0.0
                suspect(home, tx, peer_id, (-effect - allowed) / _ENOUGH)
        kept = []
        for each in sound:
            if _member(tx, each.update.peer_id).distrusted_at is None:
                kept.append(each)
            elif waiting := tx.find(schema.updates, id=each.update.id, state=intake.BUFFERED):
                intake.conclude(home, tx, waiting, "refused", _SET_ASIDE)
    if aggregation.weights == "quality" and kept:
        usual = combining.usual_norm(home, aggregation, kept)
        with home.read() as tx:
            return [
                replace(each, quality=history.quality(tx, each, usual, parameters)) for each in kept
            ]
    return kept


def suspect(home: Home, tx: Transaction, peer_id: bytes, evidence: float) -> None:
    """Add evidence against an agent, or for it if negative."""
    member, where = _member(tx, peer_id), {"peer_id": peer_id}
    suspicion = (member.suspicion or 0.0) + max(evidence, -_MOST_FORGIVEN)
    tx.update(schema.members, where, suspicion=min(_MOST_SUSPICION, max(0.0, suspicion)))
    if member.distrusted_at is None and suspicion >= 1:
        tx.update(schema.members, where, distrusted_at=home.clock().wall)
        news = "is distrusted: its updates harm the held-out set, and are set aside until they help"
        _alert(home, tx, peer_id, alerts.Kind.DISTRUSTED, news)
    elif member.distrusted_at is not None and suspicion <= 0:
        tx.update(schema.members, where, distrusted_at=None)
        _alert(home, tx, peer_id, alerts.Kind.TRUSTED, "is trusted again, since its updates help")


def _chance(tx: Transaction) -> float:
    """The harm that is put down to chance. There is less room for it while most updates help."""
    counted = tx.latest(schema.updates, _UPDATES_COMPARED, state="counted")
    usual: float = median([each.effect for each in counted if each.effect is not None] or [0.0])
    return min(_CHANCE, max(_LEAST_CHANCE, _CHANCE - usual))


def _record(
    home: Home,
    tx: Transaction,
    sound: Sound,
    cosine: float | None,
    effect: float | None,
    parameters: int,
) -> None:
    where, peer_id = {"id": sound.update.id}, sound.update.peer_id
    # A relay's sums are comparable only where they are of as many agents.
    earlier = [each for each in history.recent(tx, peer_id) if each.agents == sound.update.agents]
    tx.update(
        schema.updates,
        where,
        norm=sound.norm,
        variance=sound.variance,
        cosine=cosine,
        effect=effect,
    )
    if changes := "; ".join(history.changes(earlier, tx.get(schema.updates, **where), parameters)):
        _alert(home, tx, peer_id, alerts.Kind.CHANGED, f"has changed: {changes}")


def _member(tx: Transaction, peer_id: bytes) -> Row:
    return tx.get(schema.members, peer_id=peer_id)


def _alert(home: Home, tx: Transaction, peer_id: bytes, kind: alerts.Kind, news: str) -> None:
    name = tx.get(schema.peers, node_id=peer_id).name
    alerts.add(home, tx, kind, f"{name} {news}", peer_id)
