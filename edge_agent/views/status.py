"""The one screen: can I transmit, what waits, what is in use, and what needs doing."""

from collections.abc import Iterator
from typing import Any

from edge_agent.agent import planner
from edge_agent.node import disk, hooks, mail, windows
from edge_agent.node.emcon import clock_doubt
from edge_agent.privacy import ledger
from edge_agent.secure import progress
from edge_agent.views import attestation
from edge_agent.views.outlook import Outlook, foreseen, window_fields
from edge_agent.views.relay import relay
from scheduler.passes import Passes
from scheduler.times import iso
from scheduler.units import DAY, format_size
from store import models, outbox, schema
from store.models import Slot

LOW_DISK_BYTES = 200_000_000
_DAYS_AHEAD = 2
_FEW_RUNS = 3


def status(outlook: Outlook) -> dict[str, Any]:
    tx, orders, home = outlook.tx, outlook.orders, outlook.home
    pending, held = outbox.pending(tx), models.numbers(tx)
    contacts = [peer.last_contact_at for peer in tx.all(schema.peers, revoked=False)]
    last_contact = max(filter(None, contacts), default=None)
    fields = {
        "name": tx.fact("name"),
        "role": "relay" if outlook.is_relay else tx.fact("role"),
        "now": iso(outlook.now),
        "daemon": outlook.running,
        "port": tx.fact("port"),
        "can_transmit": outlook.obstacle is None,
        "why_not": outlook.obstacle,
        "emcon": orders.level.mode,
        "emcon_level": orders.level.name,
        "next_window": outlook.next_window and window_fields(outlook.next_window),
        "next_usable_window": outlook.next_usable and window_fields(outlook.next_usable),
        "last_contact": last_contact and iso(last_contact),
        "outbox": {"count": len(pending), "bytes": sum(row.bytes for row in pending)},
        "models": {slot.replace("-", "_"): held.get(slot) for slot in Slot},
        "clock": {"in_doubt": clock_doubt(orders) is not None, "doubt": clock_doubt(orders)},
        "attestation": attestation.attestation(outlook),
        "secure": progress.summary(home, tx),
        "disk_free_bytes": disk.free_bytes(home),
    }
    if not outlook.is_hub:
        plan = planner.plan(home, tx, orders)
        fields["training"] = {
            "state": plan.reason,
            "next_run": foreseen(plan.start),
            "paused": bool(tx.fact("paused")),
        }
        fields["budget"] = _budget(outlook)
        fields["model_file"] = str(home.paths.deployed) if held else None
    if outlook.is_relay:
        fields["relay"] = relay(outlook)
    return fields | {"warnings": list(_warnings(outlook, fields))}


def _budget(outlook: Outlook) -> dict[str, Any]:
    settings = outlook.home.settings(outlook.tx)
    live = ledger.live_blocks(outlook.tx, settings.privacy)
    runs = ledger.most_runs_left(outlook.tx, settings.privacy)
    gap = windows.usual_gap(outlook.sources, outlook.now, _DAYS_AHEAD)
    days = runs * max(settings.training.min_interval, gap or 0.0) / DAY
    return {"records": sum(block.records for block in live), "runs_left": runs, "days_left": days}


def _warnings(outlook: Outlook, fields: dict[str, Any]) -> Iterator[str]:
    """Each says what is wrong, and what to do."""
    tx = outlook.tx
    if damage := outlook.home.database.fault():
        yield f"{damage}."
    if outlook.policy.is_newer:
        yield "The EMCON orders are in a newer format. Upgrade edge-agent."
    elif not outlook.policy.readable:
        yield "The EMCON orders are unreadable. Give them again with `emcon set`."
    if doubt := fields["clock"]["doubt"]:
        yield f"The clock is in doubt: {doubt}. Check it, then run `clock confirm`."
    if not outlook.running:
        yield "The daemon is not running. Start its service, or `edge-agent run`."
    if hooks.emcon_command_owed(outlook.home, outlook.orders):
        yield "emcon.command has not run for this level. Check the radio or firewall by hand."
    if fields["disk_free_bytes"] < LOW_DISK_BYTES + disk.reserve(outlook.home, tx):
        yield f"Only {format_size(fields['disk_free_bytes'])} of disk is free. Make room."
    if fault := tx.fact("worker_fault"):
        yield f"Background work is failing: {fault}. Run `doctor`."
    for source, rule, _ in outlook.sources:
        if isinstance(rule, Passes) and (warning := rule.warning(outlook.now)):
            yield f"Window {source}: {warning}."
    if tx.fact("fork") is not None:
        yield "The hub signed one version twice. Tell its engineer; it may have been restored."
    yield from attestation.warnings(fields["attestation"])
    yield from _hub_warnings(outlook) if outlook.is_hub else _agent_warnings(outlook, fields)


def _hub_warnings(outlook: Outlook) -> Iterator[str]:
    tx = outlook.tx
    members = tx.all(schema.members)
    if any(member.alert for member in members):
        yield "An agent needs attention. See `hub status`."
    for member in members:
        if member.agents and member.agents > member.speaks_for and mail.member(tx, member.peer_id):
            name = tx.get(schema.peers, node_id=member.peer_id).name
            yield (
                f"The relay {name} reports {member.agents} agents, and counts for "
                f"{member.speaks_for}. If it is right, enrol it again with `--speaks-for`."
            )
    if outlook.is_relay and tx.fact("halted"):
        yield "The hub above refuses this relay's sums: it was restored or cloned. Enrol it again."
    if outlook.is_relay and outlook.next_window is None:
        yield "No uplink window is coming. Use `window add`, or `courier export`."


def _agent_warnings(outlook: Outlook, fields: dict[str, Any]) -> Iterator[str]:
    tx, held = outlook.tx, fields["models"]
    if held["global"] is None:
        yield "This agent is in no fleet. Get a grant from the hub, then run `join`."
        return
    if tx.fact("halted"):
        yield "The hub stopped training: this home was restored or cloned. Enrol again."
    if outlook.next_window is None:
        yield "No window is coming. Use `window add`, or `courier export`."
    if not tx.find(schema.blocks):
        yield "There are no records to learn from. Use `data add`."
    elif (runs := fields["budget"]["runs_left"]) <= _FEW_RUNS:
        left = "is nearly spent" if runs else "is spent"
        yield f"The privacy budget {left}. New records bring more: use `data add`."
    if held["global"] != held["deployed"]:
        newest = models.newest(tx)
        if newest.passed_trial is False:
            yield f"Version {newest.number} failed its trial here. See `model list`."
        elif tx.fact("deploy_held"):
            yield f"You rolled back, so version {held['deployed']} stays until `model deploy`."
        elif not outlook.home.settings(tx).deploy.automatic:
            yield f"Version {newest.number} waits for you. Use `model deploy`."
    if tx.find(schema.outbox, state=outbox.State.HELD):
        yield "A bundle is held. `outbox release` lets it go."
