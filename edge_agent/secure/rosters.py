"""Opening a secure round, closing it to uploads, and ending it."""

from collections.abc import Sequence
from statistics import median_low

from edge_agent.hub import alerts, intake, rounds
from edge_agent.node import keys, messages, versions
from edge_agent.node.home import Home
from edge_agent.node.messages import SHORT_HASH_BYTES, Descriptor, Seat
from edge_agent.secure import cohorts, protocol, terms
from edge_agent.secure.cohorts import Cohort, Phase, Timing
from store import models, outbox, schema
from store.transaction import Row, Transaction

KEPT_ROUNDS = 100
_NONCE_BYTES = 16


def timing(home: Home, tx: Transaction) -> Timing:
    settings = home.settings(tx).aggregation
    return Timing(home.clock(), settings.max_wait, rounds.rhythm(rounds.enrolled(tx), settings))


def expected(home: Home, tx: Transaction) -> list[Row]:
    """The members that are likely to bring an update in time."""
    clock = timing(home, tx)
    active = rounds.active_members(tx, home.settings(tx).aggregation, clock.now, set())
    return [member for member in active if not clock.is_too_slow(member)]


def due_rosters(home: Home, tx: Transaction) -> list[list[Row]]:
    """A member is in one collecting round at a time, so cohorts are disjoint."""
    collecting = tuple(row.id for row in tx.all(schema.cohorts, phase=Phase.COLLECTING))
    seated = {seat.peer_id for seat in tx.all(schema.seats, cohort_id=collecting)}
    fleet = expected(home, tx)
    free = [member for member in fleet if member.peer_id not in seated]
    # Those that have shown up come first, and of them the ones that have had fewest turns.
    free.sort(key=lambda member: (member.runs_left is None, member.updates_received))
    rosters = []
    for size in terms.cohort_sizes(len(free), len(fleet), tx.fact("secure")):
        roster, free = free[:size], free[size:]
        if sum(member.runs_left is not None for member in roster) >= protocol.threshold(size):
            rosters.append(roster)
    return rosters


def advance(home: Home, tx: Transaction, *, forced: bool) -> None:
    """Every step but unmasking. If `forced`, a round that has its threshold waits for no more."""
    clock = timing(home, tx)
    for cohort in cohorts.open_cohorts(tx):
        is_due = cohort.moves_at(clock) <= clock.now.wall
        is_open = cohort.row.phase == Phase.COLLECTING and not cohort.is_outdated
        if is_open and cohort.is_quorate and (is_due or forced):
            _freeze(home, tx, cohort)
        elif is_due and not cohort.can_unmask:
            _end(home, tx, cohort)
    for roster in due_rosters(home, tx):
        _open(home, tx, roster)


def _open(home: Home, tx: Transaction, roster: Sequence[Row]) -> None:
    settings, newest = home.settings(tx), models.newest(tx)
    parameters, last = versions.layout_of(tx).parameters, tx.find(schema.cohorts)
    usual = median_low(member.records for member in roster if member.records)
    lineages = (keys.lineage_of(tx.get(schema.peers, node_id=each.peer_id)) for each in roster)
    descriptor = Descriptor(
        number=last.id + 1 if last else 1,
        nonce=home.random_bytes(_NONCE_BYTES),
        roster=[Seat(each.to_bytes(), m.voucher) for each, m in zip(lineages, roster, strict=True)],
        bits=terms.bits(len(roster), parameters),
        step=terms.step(settings, parameters),
        usual_records=None if settings.aggregation.weights == "equal" else usual,
        model=newest.number,
        model_digest=newest.digest[:SHORT_HASH_BYTES],
        oldest_base=_oldest_base(tx, newest),
        training=terms.training_digest(settings.for_fleet()),
    )
    number = tx.insert(
        schema.cohorts,
        id=descriptor.number,
        digest=protocol.digest_of(descriptor),
        descriptor=messages.encode(descriptor),
        phase=Phase.COLLECTING,
        began=home.clock(),
    )
    for place, member in enumerate(roster):
        tx.insert(schema.seats, cohort_id=number, place=place, peer_id=member.peer_id)
    home.log(tx, "secure", f"round {number} opened for {len(roster)} members")


def _oldest_base(tx: Transaction, newest: Row) -> int:
    """One stale update would spoil the sum, so members drop it before masking."""
    oldest = newest
    while (before := tx.find(schema.versions, number=oldest.number - 1)) is not None:
        if before.withdrawn or newest.cycle - before.cycle > rounds.OLDEST_CYCLES / 2:
            break
        oldest = before
    return int(oldest.number)


def _freeze(home: Home, tx: Transaction, cohort: Cohort) -> None:
    number, gone = cohort.row.id, tuple(cohort.taken.keys() - cohort.uploads.keys())
    tx.update(schema.seats, {"cohort_id": number, "place": gone}, update_id=None, masking=None)
    tx.update(schema.seats, {"cohort_id": number}, told=None)
    tx.update(schema.cohorts, {"id": number}, phase=Phase.UNMASKING, began=home.clock())
    _withdraw_mail(home, tx, number)
    home.log(tx, "secure", f"round {number} closed with {len(cohort.uploads)} uploads")


def _end(home: Home, tx: Transaction, cohort: Cohort) -> None:
    """An unmasked round has already ended its updates, in the commit that published them."""
    number, ended = cohort.row.id, [each for each in cohort.taken.values() if each.counted_in]
    note = f"it went into version {ended[0].counted_in}" if ended else _failure(cohort)
    for update in cohort.uploads.values():
        intake.conclude(home, tx, update, "refused", f"round {number} failed: {note}", told=False)
    phase = Phase.COUNTED if ended else Phase.FAILED
    tx.update(schema.cohorts, {"id": number}, phase=phase, note=note)
    tx.delete(schema.seats, cohort_id=number)
    past = tx.all(schema.cohorts, phase=cohorts.ENDED)
    tx.delete(schema.cohorts, id=tuple(row.id for row in past[:-KEPT_ROUNDS]))
    _withdraw_mail(home, tx, number)
    if cohort.taken and not ended:
        alerts.add(home, tx, alerts.Kind.ROUND_FAILED, f"secure round {number} failed: {note}")
    else:
        home.log(tx, "secure", f"round {number} ended: {note}")


def _failure(cohort: Cohort) -> str:
    of = f"of its {len(cohort.seats)} members"
    if cohort.is_outdated:
        return "a version that its members may have trained on was rolled back"
    if cohort.row.phase == Phase.COLLECTING:
        return f"{len(cohort.uploads)} {of} uploaded, and it needed {cohort.threshold}"
    if cohort.is_spoilt:
        reason = next(each.reason for each in cohort.taken.values() if each.reason)
        return f"an update in it ended, because {reason}" if cohort.uploads else str(reason)
    if cohort.row.tried:
        return "its members' shares did not give the seeds that were committed to"
    if len(cohort.answers) >= cohort.threshold:
        return "an update was not sent again for the new guest key"
    return f"{len(cohort.answers)} {of} released shares, and it needed {cohort.threshold}"


def _withdraw_mail(home: Home, tx: Transaction, number: int) -> None:
    for row in outbox.pending(tx, kind=("invitation", "roll")):
        if row.details["round"] == number:
            reason = f"round {number} has moved on"
            outbox.settle(tx, home.clock().wall, row, outbox.State.SUPERSEDED, reason)
