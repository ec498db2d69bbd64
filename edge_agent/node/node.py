"""A running node, with no sockets, sleeps or processes: the daemon and the simulator drive it.

It never keeps a list of future jobs. Whenever anything changes, the clock included, it works out
afresh from `now` what is open and what is due.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import islice

from edge_agent.node import keys, windows
from edge_agent.node.gate import Gate
from edge_agent.node.home import Home
from edge_agent.node.orders import COUNTDOWN_SAVED_EVERY
from edge_agent.node.post import StorePost
from edge_agent.node.role import Call, Role
from scheduler.clock import Instant
from scheduler.emcon import Level, Mode, Orders
from scheduler.units import HOUR
from scheduler.windows import Radio, Window
from store import schema
from store.transaction import Transaction
from transport.link import Address, Contact, Link
from transport.shelf import Shelf
from transport.udp import is_literal

_LONGEST_PLAN = 6 * HOUR
_STEP_NOTICED = 0.5
_LOOKUP_RETRY = 30.0
_REST, _LONGEST_REST = 4, 1.0  # after a plan: times its length, and in seconds
_CROWD = 4  # addresses heard in one turn
_CAREFUL_SECONDS = 600.0
_WOKEN_AT_ONCE = 16
_PREPARING_SECONDS = 0.2
# The rate is nominal: a hub with no windows of its own talks at its callers' rates.
_ALWAYS = Window(-math.inf, math.inf, Radio(math.inf), 0, -math.inf)


class Node:
    def __init__(
        self,
        home: Home,
        role: Role,
        emit: Callable[[bytes, Address], None],
        resolve: Callable[[str], str],
        backlog_seconds: Callable[[int], float] = lambda _: 0.0,
    ) -> None:
        self._home = home
        self._role = role
        self._resolve = resolve
        self._gate = Gate(home, emit, backlog_seconds)
        self._start_link()
        self._careful_until = -math.inf
        self._planned: Instant | None = None
        self._replan_at = self._rested_at = -math.inf
        self._hosts: dict[str, tuple[str | None, float]] = {}
        self._forgotten: set[bytes] = set()
        self.plans_made = 0
        self.level: Level | None = None
        self.work_at = math.inf

    def notice_change(self) -> None:
        self._replan_at = -math.inf

    def receive(self, datagram: bytes, address: Address) -> None:
        if any(
            contact.address == address and not self._is_below(peer_id)
            for peer_id, (_, contact) in self._contacts.items()
        ):
            self._gate.count_received(len(datagram))
        self._link.receive(datagram, address, self._home.clock().uptime)

    def receive_all(self, arrivals: Sequence[tuple[bytes, Address]]) -> None:
        """A crowd shares one commit, or the disk would make its calls time out and multiply.

        Nothing is sent meanwhile, so a receipt still follows the commit.
        """
        now, callers = self._home.clock().uptime, {address for _, address in arrivals}
        crowded = len(callers) >= _CROWD and now >= self._careful_until
        try:
            with self._home.database.one_commit() if crowded else nullcontext():
                for datagram, address in arrivals:
                    self.receive(datagram, address)
        except BaseException:
            if crowded:
                # The link remembers what the store has not kept, so it starts as after a crash.
                self._start_link()
                self._replan_at, self._careful_until = -math.inf, now + _CAREFUL_SECONDS
            raise

    def advance(self) -> float:
        """Do what is due, and return the uptime at which to be called again."""
        now = self._home.clock()
        if self._home.database.fault():
            self.notice_change()  # The plan then fails, and leaves the gate shut.
        stepped = self._planned is None or abs(now.step_since(self._planned)) > _STEP_NOTICED
        changed = self._post.changed
        # A caller's mail concerns that caller alone. Anything else may concern every peer.
        everyone = stepped or now.uptime >= self._replan_at or changed & self._contacts.keys()
        if everyone or (changed and now.uptime >= self._rested_at):
            self._replan()
            concerned = self._link.in_contact() if everyone else changed | self._contacts.keys()
            self._post.put_off |= dict.fromkeys(sorted(concerned))
            began, now = now, self._home.clock()
            # A plan looks at a whole fleet, so mail may not keep a hub planning all the time.
            self._rested_at = now.uptime + min(_LONGEST_REST, _REST * (now.uptime - began.uptime))
        # A few peers at a time, so that a crowd's models do not keep a caller waiting.
        for peer_id in list(islice(self._post.put_off, _WOKEN_AT_ONCE)):
            del self._post.put_off[peer_id]
            self._link.wake(peer_id)
        self._post.prepares_until = now.uptime + _PREPARING_SECONDS
        capped_until = self._gate.capped_until
        wake = self._link.transmit(now.uptime, self._send)
        if self._post.changed & self._contacts.keys() or self._gate.capped_until != capped_until:
            self._replan_at = now.uptime
        if self._post.put_off:
            return now.uptime
        mail_at = max(now.uptime, self._rested_at) if self._post.changed else math.inf
        return min(self._replan_at, mail_at, math.inf if wake is None else wake)

    def stop(self) -> None:
        self._gate.shut()
        self._link.flush()

    def _start_link(self) -> None:
        home = self._home
        self._post = StorePost(home, self._role)
        self._link = Link(
            home.identity,
            self._post,
            Shelf(home.paths.incoming, durable=home.durable),
            answers=self._answers,
            random_bytes=home.random_bytes,
        )
        self._contacts: dict[bytes, tuple[Call, Contact]] = {}
        self._keyed_for: object = None

    def _is_below(self, peer_id: bytes) -> bool:
        """Whether this is a relay, and that one of its agents."""
        return self._role.relaying is not None and peer_id != self._role.relaying.hub_id

    def _answers(self, peer_id: bytes) -> bool:
        return self._is_below(peer_id) if self._role.relaying else self._role.answers_calls

    def _send(self, peer_id: bytes, datagram: bytes, address: Address) -> bool:
        rate_bps = self._link.rate_bps(peer_id)
        return self._gate.send(datagram, address, rate_bps, downward=self._is_below(peer_id))

    def _replan(self) -> None:
        # Shut first: if the store or the settings cannot be read, the gate stays that way.
        self._gate.shut()
        self.work_at = math.inf
        self._post.changed, self._replan_at = set(), -math.inf
        orders = self._home.orders.keep_time().orders
        now = self._planned = orders.anchor
        self.level = orders.level
        horizon = now.wall + (COUNTDOWN_SAVED_EVERY if orders.timed else _LONGEST_PLAN)
        edges = [orders.next_change(horizon)]

        with self._home.write() as tx:
            keys.erase_unneeded(self._home, tx)
            keyed_for = self._home.identity, tx.fact("key_changes")
            known, relaying = windows.sources(tx), self._role.relaying
            always = self._role.answers_calls and not known and not relaying
            window = _ALWAYS if always else next(windows.usable(known, orders), None)
            if window and window.start > now.wall:
                edges.append(window.start)
                window = None
            calls = self._calls_in(tx, self._role, window, orders, edges)
            if relaying:
                calls |= self._calls_in(tx, relaying.downward, _ALWAYS, orders, edges)
            work_at = self._role.work_at(tx, orders)
            revoked = {peer.node_id for peer in tx.all(schema.peers, revoked=True)}

        if keyed_for != self._keyed_for:
            self._link.rekey(self._home.identity)
            self._keyed_for = keyed_for
        for peer_id in revoked - self._forgotten:
            self._link.forget(peer_id)
        self._forgotten = revoked
        self._gate.window, self._gate.downward = window, _ALWAYS if relaying else None
        self._make_calls(calls, orders, edges)
        self.plans_made += 1
        self.work_at = now.uptime + work_at - now.wall
        self._replan_at = now.uptime + max(min(edges) - now.wall, 1e-3)

    def _calls_in(
        self, tx: Transaction, role: Role, window: Window | None, orders: Orders, edges: list[float]
    ) -> dict[bytes, Call]:
        now, mode = orders.anchor, orders.level.mode
        if window and now.uptime < self._gate.capped_until and mode != Mode.OPEN:
            edges.append(now.wall + self._gate.capped_until - now.uptime)
        elif window and mode != Mode.SILENT:
            calls, ask_at = role.calls(tx, orders, window, self._link)
            edges += [ask_at, window.end]
            return calls
        return {}

    def _make_calls(self, calls: dict[bytes, Call], orders: Orders, edges: list[float]) -> None:
        now, contacts = orders.anchor, {}
        for peer_id, call in calls.items():
            host = self._look_up(call, now)
            if host is None:
                edges.append(now.wall + _LOOKUP_RETRY)
                continue
            contact = self._contact(peer_id, call, host, orders)
            before = self._contacts.get(peer_id)
            # Kept as it was, so that the link sees one unbroken contact.
            if before and before[0] == call and _same_terms(before[1], contact):
                contact = before[1]
            self._link.open(peer_id, contact, now.uptime)
            contacts[peer_id] = call, contact
        for peer_id in self._contacts.keys() - contacts.keys():
            self._link.close(peer_id)
        self._contacts = contacts

    def _contact(self, peer_id: bytes, call: Call, host: str, orders: Orders) -> Contact:
        radio, now = call.radio, orders.anchor
        own = None if self._is_below(peer_id) else self._gate.allowance_left()
        allowances = [radio.byte_allowance, own]
        return Contact(
            (host, call.address[1]),
            radio.rate_bps,
            now.uptime + call.until - now.wall,
            radio.round_trip,
            windows.datagram_limit(radio, orders.level),
            call.one_way_loss,
            min((max(0, each) for each in allowances if each is not None), default=None),
        )

    def _look_up(self, call: Call, now: Instant) -> str | None:
        name = call.address[0]
        if is_literal(name):
            return name
        if name == "localhost":
            return "127.0.0.1"
        host, ask_at = self._hosts.get(name, (None, -math.inf))
        if now.uptime >= ask_at:
            found = self._gate.look_up(name, self._resolve, call.radio.rate_bps)
            host = found or host
            self._hosts[name] = host, now.uptime + (HOUR if found else _LOOKUP_RETRY / 2)
        return host


def _same_terms(old: Contact, new: Contact) -> bool:
    same_end = old.ends_at == new.ends_at or abs(old.ends_at - new.ends_at) < _STEP_NOTICED
    return same_end and (old.address, old.datagram_bytes) == (new.address, new.datagram_bytes)
