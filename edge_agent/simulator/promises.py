"""Checks on silence, delivery, models and membership, made as the simulation goes."""

import hashlib
from collections import Counter, deque
from collections.abc import Sequence

from edge_agent.hub.intake import BUFFERED
from edge_agent.node import versions
from edge_agent.node.home import is_secure
from edge_agent.privacy import ledger
from edge_agent.simulator.host import Host
from edge_agent.simulator.member import Member
from scheduler.emcon import Mode
from scheduler.units import HOUR
from store import models, outbox, schema
from store.outbox import State
from transport.link import IP_UDP_HEADER_BYTES, Address

_ROUNDING = 1e-3


class Promises:
    def __init__(self, hub: Host, members: Sequence[Member]) -> None:
        self._hub, self._members, self._world = hub, members, hub.world
        self._by_address = {member.host.address: member for member in members}
        self._restricted: dict[int, deque[tuple[float, int]]] = {m.number: deque() for m in members}
        self._published: dict[int, bytes] = {}
        self._heard_when_revoked: dict[int, int] = {}

    def agent_sends(self, member: Member, datagram: bytes, address: Address) -> None:
        name, now, wall = member.host.name, self._world.now, member.host.home.clock().wall
        if address != self._hub.address:
            raise self._world.broken("members only", f"{name} answered a stranger")
        if not any(rule.spans(wall - _ROUNDING, wall + _ROUNDING) for _, rule, _ in member.sources):
            raise self._world.broken("silence", f"{name} sent outside its windows")
        for level, rule in member.ordered:
            spans = [
                span
                for span in rule.spans(now, now + _ROUNDING)
                if span[0] <= now < span[1] - _ROUNDING
            ]
            if spans and level.mode == Mode.SILENT:
                raise self._world.broken("silence", f"{name} sent under an order of silence")
            if spans and level.bytes_per_hour is not None:
                sent = self._restricted[member.number]
                if not sent or sent[-1][0] != now:
                    sent.append((now, len(datagram) + IP_UDP_HEADER_BYTES))
                while sent[0][0] <= max(now - HOUR, spans[0][0] - _ROUNDING):
                    sent.popleft()
                if sum(size for _, size in sent) > level.bytes_per_hour:
                    raise self._world.broken("silence", f"{name} passed its hourly cap")

    def hub_sends(self, address: Address) -> Member:
        member = self._by_address.get(address)
        if member is None or member.revoked:
            whom = f"{member.host.name}, which is revoked" if member else "a stranger"
            raise self._world.broken("members only", f"the hub sent to {whom}")
        return member

    def note_newest(self) -> int | None:
        """Remember the bytes of the hub's newest version, and return its number if it is new."""
        with self._hub.home.read() as tx:
            newest = models.newest(tx)
            if newest.number in self._published:
                return None
            self._published[newest.number] = hashlib.sha256(versions.export(tx, newest)).digest()
        return int(newest.number)

    def hub_worked(self) -> None:
        if number := self.note_newest():
            with self._hub.home.read() as tx:
                counted = tx.find(schema.updates, state="counted", counted_in=number)
                # In a secure fleet, the next round is already collecting.
                left = not is_secure(tx) and tx.find(schema.updates, state=BUFFERED)
                if counted is None or left:
                    how = f"version {number} left its updates to count again"
                    raise self._world.broken("delivery", how)

    def agent_worked(self, member: Member) -> None:
        home = member.host.home
        with home.read() as tx:
            number = models.numbers(tx)[models.Slot.DEPLOYED]
        if hashlib.sha256(home.paths.deployed.read_bytes()).digest() != self._published.get(number):
            how = f"{member.host.name}'s deployed file is not the hub's version {number}"
            raise self._world.broken("a good model", how)

    def audit_delivery(self) -> None:
        """What each agent believes of its updates, against what the hub did with them."""
        for member in self._members:
            with self._hub.home.read() as tx:
                arrived = tx.all(schema.updates, peer_id=member.host.home.identity.public.node_id)
            with member.host.home.read() as tx:
                sent = tx.all(schema.outbox, kind="update")
                finished = len(tx.all(schema.runs, state="finished"))
            states = {
                update.sequence: update.state.replace("baseless", "refused") for update in arrived
            }
            faults = [f"{finished} runs finished as {len(sent)} updates"] * (finished != len(sent))
            copies = Counter(update.sequence for update in arrived)
            faults += [
                f"update {sequence} was taken in twice"
                for sequence in copies
                if copies[sequence] > 1
            ]
            for row in (row for row in sent if row.sequence and row.state not in outbox.PENDING):
                hub_says = states.get(row.sequence, "unknown")
                agrees = (
                    hub_says != "unknown" if row.state == State.DELIVERED else hub_says == row.state
                )
                if not (agrees and row.reason):
                    faults.append(
                        f"update {row.sequence} is {row.state} there, and {hub_says} at the hub"
                    )
            if faults:
                raise self._world.broken("delivery", f"for {member.host.name}, {faults[0]}")
            if member.revoked and len(arrived) > self._heard_when_revoked.setdefault(
                member.number, len(arrived)
            ):
                raise self._world.broken(
                    "members only", f"{member.host.name} contributed while revoked"
                )

    def backlog(self) -> tuple[int, dict[int, set[int]]]:
        """The newest version, and each agent's waiting bundles."""
        waiting = {}
        for member in self._members:
            with member.host.home.read() as tx:
                waiting[member.number] = {row.id for row in outbox.pending(tx)}
        return max(self._published), waiting

    def audit_recovery(self, version: int, backlog: dict[int, set[int]], since: float) -> None:
        """Given the backlog when the faults stopped: it has drained, and learning has gone on."""
        newest, waiting = self.backlog()
        for member in (member for member in self._members if self._could_talk(member, since)):
            name, home = member.host.name, member.host.home
            if stuck := backlog[member.number] & waiting[member.number]:
                raise self._world.broken("delivery", f"{name}'s bundle {min(stuck)} never left")
            with home.read() as tx:
                held = models.numbers(tx)[models.Slot.GLOBAL]
                can_learn = bool(ledger.live_blocks(tx, home.settings(tx).privacy))
            if held < version or (can_learn and min(newest, held) == version):
                raise self._world.broken("delivery", f"{name} has stalled at version {held}")

    def _could_talk(self, member: Member, since: float) -> bool:
        lasting = [rule for level, rule in member.ordered if level.mode == Mode.SILENT]
        silent = any(
            end - start > HOUR * 24 and end > since + 1
            for rule in lasting
            for start, end in rule.spans(since, self._world.now)
        )
        offline = any(end > since + 1 for _, end in member.air.outages)
        return not member.revoked and bool(
            member.group.courier_every or (member.sources and not silent and not offline)
        )
