"""Whether an agent's updates may leave, and for which key, by what it demands of its hub."""

import math
from functools import lru_cache
from typing import NamedTuple

from edge_agent.errors import BadInput
from edge_agent.node import guest, keys
from edge_agent.node.home import Home
from edge_agent.node.messages import Evidence
from edge_agent.settings import Attestation, validated
from store import schema
from store.transaction import Transaction
from transport.identity import PublicIdentity
lazy from edge_agent import attestation
lazy from edge_agent.attestation import Attested, Demands

_RECHECKED_EVERY = 60.0


class Verdict(NamedTuple):
    """With a `fault`, no update may leave. Otherwise they follow the `evidence`, if any."""

    evidence: Evidence | None = None
    fault: str | None = None
    attested: "Attested | None" = None  # noqa: UP037 - unquoted, it would be imported here

    @property
    def key(self) -> bytes:
        return self.evidence.key if self.evidence else b""


def granted(tx: Transaction) -> Attestation | None:
    pinned = tx.fact("demand", [0, None])[1]
    return pinned and validated(Attestation, pinned, "the grant")


def demanded(home: Home, tx: Transaction) -> list[Attestation]:
    """Evidence must meet each of these, so an agent's own settings can only add to its grant's."""
    own, pinned = home.settings(tx).attestation, granted(tx)
    if pinned is None:
        return [own] if own.measurements else []
    return [pinned, own.over(pinned)] if own.model_fields_set else [pinned]


def newest_evidence(tx: Transaction) -> Evidence | None:
    held = tx.fact("hub_evidence")
    return held and Evidence(*held)


def verdict(home: Home, tx: Transaction) -> Verdict:
    evidence, demands = newest_evidence(tx), demanded(home, tx)
    if not demands:
        return Verdict(evidence)
    if tx.fact("charter"):
        return Verdict(fault="attestation is demanded, and a relay cannot be attested")
    if evidence is None:
        return Verdict(fault="attestation is demanded, and the hub has sent no evidence yet")
    if not evidence.key:
        return Verdict(fault="attestation is demanded, and the hub no longer runs attested")
    hub = keys.lineage_of(tx.get(schema.peers, node_id=tx.fact("hub_id"))).first
    return judge(home, hub, evidence, demands)


def judge(
    home: Home, hub: PublicIdentity, evidence: Evidence, demands: list[Attestation]
) -> Verdict:
    now = math.ceil(home.clock().wall / _RECHECKED_EVERY) * _RECHECKED_EVERY
    checked = tuple(each.demands() for each in demands)
    return _check(evidence, guest.binding(hub, evidence.key), checked, now)


@lru_cache(maxsize=1)
def _check(evidence: Evidence, binding: bytes, demands: tuple[Demands, ...], now: float) -> Verdict:
    try:
        passed = [attestation.check(evidence.evidence, binding, each, now) for each in demands]
    except BadInput as fault:
        return Verdict(fault=f"the hub's evidence is refused: {fault}")
    return Verdict(evidence, None, min(passed, key=lambda each: each.valid_until))
