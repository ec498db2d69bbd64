"""When an end may speak, and when it must: the limits of a contact, and its timers.

`Lease` is the answering end's view of a contact, and `Call` the calling end's. Only the caller
speaks unprompted: it says hello, keeps the lease alive, and calls anew when the peer falls silent,
because a peer that has restarted refuses the rest of the old call as a replay.

A datagram that was recorded and never arrived looks fresh whenever it is replayed, and from
anywhere. So a caller's new address is on trial until it reports on something that was sent there.
"""

import math
from collections import deque

from transport.contact import IP_UDP_HEADER_BYTES, Address, Contact, choose_datagram_bytes
from transport.memory import Memory
from transport.path import Path
from transport.session import Session
from transport.wire import Message, Opening, Report

_LONGEST_LEASE_SECONDS = 3900.0  # outlasts two lost renewals
_LONGEST_CALL_SECONDS = 1200.0
_LONGEST_PUSH_CALL_SECONDS = 10.0  # the most that a receiver's restart can cost
_LONGEST_PROBE_WAIT = 600.0
_QUICK_PROBES = 24
_TRIAL_PROBES = 7
_IDLE_TRIALS_APART = 3600.0
_HELLO_BYTES = 70
_IDLE_SHARE = 1 / 2000  # of the airtime, for the first renewal; each later one waits longer
_BRIEF_IDLE_FACTOR = 16
_CONTACTS_REMEMBERED = 16
_AMPLE_TIMEOUTS = 20  # in a window this long, one more round trip hardly counts
_CALLS_KEPT = 4
_SAME_END_SECONDS = 1.0


class Conversation:
    """What both ends share: a path, an end, an allowance, and the wait for a report."""

    one_way_loss: float | None = None

    def __init__(self, path: Path, ends_at: float, address: Address) -> None:
        self.path = path
        self.ends_at = ends_at
        self.address = address
        self.allowance = math.inf
        self.session: Session | None = None
        self.report_due = False
        self.full = False  # the time or bytes left are too few for a symbol
        self.spent = False  # or for anything
        self.heard_at = -math.inf
        self._question: int | None = None  # the newest datagram that asks for a report
        self._asked_at = -math.inf
        self._silent_since = math.inf
        self._probes = 0

    @property
    def datagram_bytes(self) -> int:
        return self.path.datagram_size - IP_UDP_HEADER_BYTES

    @property
    def takes_cargo(self) -> bool:
        return not self.full

    def fits(self, size: int, now: float, reserve: int = 0) -> bool:
        return now + self.path.transit(size) <= self.ends_at and size + reserve <= self.allowance

    def probe_at(self, symbols_at_stake: int) -> float:
        """When to ask again. The wait grows with the silence, more slowly while data waits."""
        if self._question is None:
            return -math.inf
        timeout, silence = self.path.timeout, self._asked_at - self._silent_since
        heard = self.heard_at > -math.inf
        if self._probes == 0:
            # An earlier question may be overdue already, and then the link is standing idle.
            wait = max(timeout / 8, timeout - silence)
        elif not symbols_at_stake:
            wait = max(timeout, self._hello_wait(silence))
        elif self._probes < _QUICK_PROBES and (heard or self._probes < 2 * symbols_at_stake):
            # A fade is the likely cause, or else the probes cost little beside the bundle.
            wait = max(timeout / 8, silence / 16)
        else:
            wait = max(timeout / 2, silence / 3)
        return self._asked_at + min(wait, _LONGEST_PROBE_WAIT)

    def hello_at(self, *, cargo_waits: bool = False) -> float:
        """When to speak although no cargo can go."""
        return math.inf

    def prepare(self, now: float) -> Session:
        """The session that the next datagram belongs to."""
        assert self.session
        return self.session

    def opening(self, now: float) -> Opening | None:
        return None

    def wants_answer(self, now: float) -> bool:
        return False

    def drop_question(self) -> None:
        self._question, self._silent_since, self._probes = None, math.inf, 0

    def spend(self, size: int, now: float) -> None:
        self.path.note_sent(size, now)
        self.allowance -= size

    def note_sent(self, message: Message, size: int, now: float) -> None:
        assert self.session
        self.session.note_sent(size, now)
        self.spend(size, now)
        self.report_due = False
        if message.cargo and message.cargo.position:
            self._probes = 0
        elif message.asks and self._question is not None:
            self._probes += 1
        if message.asks:
            self._question, self._asked_at = message.number, max(now, self.path.free_at)
            self._silent_since = min(self._silent_since, self._asked_at)

    def note_heard(self, message: Message, spent: int, now: float) -> None:
        self.allowance -= spent
        self.heard_at = now
        self._probes = 0
        self._silent_since = math.inf if self._question is None else now

    def note_report(self, session: Session, report: Report, size: int, now: float) -> None:
        if sample := session.measure(report, now):
            self.path.learn(sample, size, now)
        if session is self.session and self._question is not None and report.seen >= self._question:
            self.drop_question()

    def _hello_wait(self, silence: float) -> float:
        return silence


class Lease(Conversation):
    """Leave to answer a caller, on the terms that it gave."""

    def __init__(self, opening: Opening, address: Address, now: float, former: Path | None) -> None:
        size = opening.datagram_bytes + IP_UDP_HEADER_BYTES
        super().__init__(Path(opening.rate_bps, size, opening.round_trip, former), now, address)
        self._trial_from: int | None = 0  # the first datagram sent to an address on trial
        self._proven_host, self._proven_at = "", -math.inf

    @property
    def on_trial(self) -> bool:
        return self._trial_from is not None

    @property
    def takes_cargo(self) -> bool:
        return not self.full and not self.on_trial

    def suits(self, opening: Opening, now: float) -> bool:
        """Whether a new call continues this contact, so that what was measured still holds."""
        terms = opening.rate_bps, opening.datagram_bytes
        return now < self.ends_at and terms == (self.path.planned_bps, self.datagram_bytes)

    def begin(self, opening: Opening, size: int, now: float) -> Session:
        # The opening spent this long on its way, so the caller's window ends that much sooner.
        lease = min(opening.lease_seconds, _LONGEST_LEASE_SECONDS)
        self.ends_at = now + lease - self.path.transit(size)
        self.allowance = math.inf if opening.byte_allowance is None else opening.byte_allowance
        self.session = Session(opening.call, now, calling=False)
        self.full = self.spent = self.report_due = False
        self._trial_from = 0 if self.on_trial else None
        self.drop_question()
        return self.session

    def note_source(self, source: Address, report: Report | None) -> None:
        assert self.session
        if source != self.address:
            self.address, self._trial_from = source, self.session.next_number
            self.drop_question()
        elif report and self._trial_from is not None and report.seen >= self._trial_from:
            self._proven_host, self._proven_at = source[0], self.heard_at
            self.end_trial()

    def end_trial(self) -> None:
        self._trial_from = None

    def hello_at(self, *, cargo_waits: bool = False) -> float:
        if not self.on_trial or self._probes >= _TRIAL_PROBES:
            return math.inf
        if self._question is not None:
            return self._asked_at + self.path.timeout * 2.0**self._probes
        return -math.inf if cargo_waits or not self._is_rebinding else math.inf

    def wants_answer(self, now: float) -> bool:
        return self.on_trial

    @property
    def _is_rebinding(self) -> bool:
        """A translator that gives each idle renewal a new port will forget this one too."""
        is_recent = self.heard_at < self._proven_at + _IDLE_TRIALS_APART
        return is_recent and self.address[0] == self._proven_host


class Call(Conversation):
    """A contact that this end opened."""

    def __init__(self, contact: Contact, memory: Memory, now: float, former: Call | None) -> None:
        size = contact.datagram_bytes or choose_datagram_bytes(
            contact.rate_bps,
            contact.ends_at - now,
            contact.byte_allowance,
            one_way=contact.one_way_loss is not None,
        )
        former_path = former.path if former else None
        path = Path(contact.rate_bps, size + IP_UDP_HEADER_BYTES, contact.round_trip, former_path)
        super().__init__(path, contact.ends_at, contact.address)
        self.one_way_loss = contact.one_way_loss
        if contact.byte_allowance is not None:
            self.allowance = contact.byte_allowance
        # Answers to earlier calls are still taken in: the peer may not have heard of a newer one.
        # Each stays with its own contact, so that it cannot make a later one speak.
        self.sessions: deque[tuple[Conversation, Session]] = (
            former.sessions if former else deque(maxlen=_CALLS_KEPT)
        )
        self.expects_more = False  # the peer is part way through a bundle
        self._contact = contact
        self._memory = memory
        self._reached = False
        self._active_at = now
        self._idle_renewals = 0
        self._opened_at = now
        # For the latest contacts, newest first: whether the peer never answered.
        self._missed: deque[bool] = former._missed if former else deque(maxlen=_CONTACTS_REMEMBERED)
        if former and former.one_way_loss is None and former._asked_at > -math.inf:
            self._missed.appendleft(former.heard_at == -math.inf)
        self._waits_for_answer = self._is_doubtful()

    @property
    def takes_cargo(self) -> bool:
        return not self.full and (not self._waits_for_answer or self.heard_at > -math.inf)

    def update(self, contact: Contact) -> bool:
        """Take in new limits. False if more than the limits has changed."""
        old = self._contact
        terms = ("address", "rate_bps", "round_trip", "datagram_bytes", "one_way_loss")
        if any(getattr(contact, term) != getattr(old, term) for term in terms):
            return False
        limits_moved = abs(contact.ends_at - old.ends_at) > _SAME_END_SECONDS
        if contact.byte_allowance != old.byte_allowance:
            allowance = math.inf if contact.byte_allowance is None else contact.byte_allowance
            limits_moved |= not self.allowance / 2 <= allowance <= max(self.allowance * 2, 0)
            self.allowance = allowance
        self._contact, self.ends_at = contact, contact.ends_at
        self.full = self.spent = False
        if limits_moved:  # the peer learns limits only from a new call
            self.session, self._reached = None, False
            self.report_due = False
            self.drop_question()
        return True

    def hello_at(self, *, cargo_waits: bool = False) -> float:
        if self.one_way_loss is not None:
            return math.inf
        if not self._reached or self._question is not None:
            return self.probe_at(symbols_at_stake=int(self.expects_more))
        if self.expects_more:
            return self.heard_at + self._stall_seconds
        return self._active_at + self._idle_seconds

    def wants_answer(self, now: float) -> bool:
        # An idle renewal goes unanswered, which halves its cost.
        waiting = not self._reached or self._question is not None or self.expects_more
        return waiting and now >= self.hello_at()

    def prepare(self, now: float) -> Session:
        if self.session is None or (self.session.next_number and self._worn_out(self.session, now)):
            call = self._memory.name_call(expects_answer=self.one_way_loss is None)
            self.session = Session(call, now, calling=True)
            self.sessions.appendleft((self, self.session))
            if self._question is not None:
                self._question = 0
        return self.session

    def opening(self, now: float) -> Opening | None:
        """Every datagram names the call until one is answered, since any may be the first heard."""
        assert self.session
        if self.session.newest >= 0:
            return None
        lease = min(self.ends_at - now, _LONGEST_LEASE_SECONDS)
        return Opening(
            self.session.call,
            self.path.planned_bps,
            self.path.known_round_trip,
            self.datagram_bytes,
            max(lease, 0) if self.one_way_loss is None else 0,
            None if self.allowance == math.inf else max(0, int(self.allowance)),
        )

    def note_sent(self, message: Message, size: int, now: float) -> None:
        idle = not (message.asks or message.cargo or message.report or message.receipts)
        self._idle_renewals = self._idle_renewals + 1 if idle else 0
        self._active_at = now
        super().note_sent(message, size, now)

    def note_heard(self, message: Message, spent: int, now: float) -> None:
        self._active_at = now
        self._memory.note_answer()
        self._reached |= self.session is not None and self.session.newest >= 0
        super().note_heard(message, spent, now)

    def _is_doubtful(self) -> bool:
        """Where windows are sometimes missed, a hello finds out for less than a bundle does.

        After two misses running, the peer may be listening in silence, so data goes regardless.
        """
        ample = _AMPLE_TIMEOUTS * self.path.timeout <= self._seconds and self._is_brief
        perhaps_silent = list(self._missed)[:2] == [True, True]
        return self.one_way_loss is None and ample and any(self._missed) and not perhaps_silent

    def _hello_wait(self, silence: float) -> float:
        # On a link that loses little, more hellos soon would not end the silence.
        if self._is_brief and self.heard_at == -math.inf and self.path.is_clean:
            return min(3 * silence, self._seconds / 3)
        return silence

    @property
    def _seconds(self) -> float:
        return self.ends_at - self._opened_at

    @property
    def _is_brief(self) -> bool:
        """One lease covers it, so a renewal serves only a peer that restarts meanwhile."""
        return self._seconds <= _LONGEST_LEASE_SECONDS

    @property
    def _stall_seconds(self) -> float:
        return 3 * self.path.timeout + 8 * self.path.datagram_seconds

    @property
    def _first_idle_seconds(self) -> float:
        spaced = self.path.airtime(_HELLO_BYTES) / _IDLE_SHARE
        if self._is_brief:
            spaced *= _BRIEF_IDLE_FACTOR
        return max(2.0, 2 * self._stall_seconds, spaced)

    @property
    def _idle_seconds(self) -> float:
        growth = 4.0 ** min(self._idle_renewals, 8)
        return min(self._first_idle_seconds * growth, _LONGEST_CALL_SECONDS)

    def _worn_out(self, session: Session, now: float) -> bool:
        if self.one_way_loss is not None:
            return now >= session.began_at + _LONGEST_PUSH_CALL_SECONDS
        unanswered_since = max(self._silent_since, session.began_at)
        return (
            now >= session.began_at + _LONGEST_CALL_SECONDS
            or now >= self._active_at + self._first_idle_seconds
            or (self._probes > 0 and now >= unanswered_since + 3 * self.path.timeout)
        )
