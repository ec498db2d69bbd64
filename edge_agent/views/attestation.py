"""Where attestation stands: on an agent whether updates may leave, and on a hub its evidence."""

from collections.abc import Iterator
from typing import Any

from edge_agent.node import demand
from edge_agent.node.messages import Evidence
from edge_agent.views.outlook import Outlook
from edge_agent.wording import capitalised
from scheduler.times import iso
lazy from edge_agent.attestation import describe


def attestation(outlook: Outlook) -> dict[str, Any] | None:
    """None where it is neither demanded nor in use. `state` is a clause."""
    if outlook.is_hub:
        return _of_hub(outlook)
    _, fault, attested = demand.verdict(outlook.home, outlook.tx)
    if attested is None:
        return {"ok": False, "state": f"updates are held: {fault}"} if fault else None
    until = iso(attested.valid_until)
    return {
        "ok": True,
        "state": f"the hub's {attested.platform} evidence passes, until {until}",
        "platform": attested.platform,
        "measurement": attested.measurement,
        "valid_until": until,
    }


def warnings(fields: dict[str, Any] | None) -> Iterator[str]:
    if fields and not fields["ok"]:
        yield f"{capitalised(fields['state'])}."


def _of_hub(outlook: Outlook) -> dict[str, Any] | None:
    tx = outlook.tx
    approved = outlook.home.settings(tx).attestation
    if not (tx.fact("guest_key") and outlook.running):
        state = "agents hold their updates until this hub is started with `run --attested`"
        return {"ok": False, "state": state} if approved.measurements else None
    if tx.fact("evidence_fault") or not tx.fact("own_evidence"):
        why = tx.fact("evidence_fault", "the kernel has not answered yet")
        return {"ok": False, "state": f"no new evidence could be made: {why}"}

    home, evidence = outlook.home, Evidence(*tx.fact("own_evidence"))
    platform, measurement = describe(evidence.evidence)
    state, fault = f"runs in {platform}, with the measurement {measurement}", None
    if approved.measurements:
        fault = demand.judge(home, home.identity.first, evidence, [approved]).fault
    if fault:
        state = f"agents hold their updates: {fault}"
    return {"ok": not fault, "state": state, "platform": platform, "measurement": measurement}
