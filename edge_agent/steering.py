"""The operator's changes to the outbox, the planner and the settings."""

import copy
import tomllib
from typing import Any

from edge_agent.agent import updates
from edge_agent.errors import BadInput, Refused
from edge_agent.hub import attested
from edge_agent.node import demand
from edge_agent.node.home import Home, is_hub, is_relay, require_agent, require_same_secrecy
from edge_agent.relay import sums, uplink
from edge_agent.settings import HUB_SECTIONS, Settings, flatten, normalised, resolve
from edge_agent.tiers import Tier
from store import outbox, schema
from store.outbox import State
from store.transaction import Row, Transaction


def bundle(tx: Transaction, number: int) -> Row:
    row = tx.find(schema.outbox, id=number)
    if row is None:
        raise BadInput(f"there is no bundle {number}; `edge-agent outbox list` shows them")
    return row


def steer_bundle(home: Home, number: int, state: State) -> Row:
    """Hold, release or drop. Returns the row as it was."""
    with home.write() as tx:
        row = bundle(tx, number)
        if row.state not in outbox.PENDING:
            raise BadInput(f"bundle {number} no longer waits: it is {row.state}")
        if state == State.DROPPED:
            updates.abandon(home, tx, row, state, "dropped by the operator")
            sums.dropped(home, tx, row)
        else:
            tx.update(schema.outbox, {"id": number}, state=state)
            home.log(
                tx, "outbox", f"{row.kind} {number} {'held' if state == State.HELD else 'released'}"
            )
    return row


def set_paused(home: Home, paused: bool) -> None:
    with home.write() as tx:
        require_agent(tx)
        tx.set_fact("paused", paused)
        home.log(tx, "train", f"planned training {'paused' if paused else 'resumed'}")


def change_setting(home: Home, key: str, text: str | None) -> str:
    """With no text, go back to the default. Returns the key as the docs spell it."""
    (key,) = normalised({key: None})
    with home.write() as tx:
        own, policy = home.own_settings(), tx.fact("policy")
        if not is_hub(tx) and key.partition(".")[0] in HUB_SECTIONS:
            raise BadInput(f"{key} is a hub's setting, and this home is an agent's")
        if text is None and key not in flatten(own):
            raise BadInput(f"{key} is not set on this node")
        *likelier, last = (_with(own, key, value) for value in _readings(text))
        changed = next((each for each in likelier if _is_valid(each)), last)
        wanted = resolve(changed, None, "cannot set that")
        require_same_secrecy(tx, wanted, "cannot set that")
        if is_relay(tx):
            uplink.require_mean(wanted.aggregation)
        if policy is not None and text is not None:
            _require_no_looser(key, wanted, policy)
        if key.startswith("attestation.") and text is not None:
            _require_attestable(tx, key, wanted)
        home.save_settings(changed)
        home.log(tx, "config", f"{key} unset" if text is None else f"{key} set to {text}")
    return key


def _readings(text: str | None) -> list[Any]:
    """A number or a truth value if the setting takes one, and otherwise the text itself."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return [text]
    return [value, text] if isinstance(value, int | float) else [text]


def _is_valid(own: dict[str, Any]) -> bool:
    try:
        resolve(own, None, "")
    except BadInput:
        return False
    return True


def _with(own: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    changed = section = copy.deepcopy(own)
    *path, name = key.split(".")
    for part in path:
        section = section.setdefault(part, {})
        if not isinstance(section, dict):
            raise BadInput(f"unknown key {key}")
    section[name] = value
    if value is None:
        del section[name]
    return changed


def _require_attestable(tx: Transaction, key: str, wanted: Settings) -> None:
    if wanted.attestation.measurements and (tx.fact("charter") or attested.has_relays(tx)):
        raise Refused(f"{attested.NO_RELAYS} where attestation is demanded")
    if (granted := demand.granted(tx)) and key in wanted.attestation.looser_keys(granted):
        raise Refused(f"the grant pins {key}; a platform may be stricter, never looser")


def _require_no_looser(key: str, wanted: Settings, policy: dict[str, Any]) -> None:
    granted, privacy = policy["privacy"], wanted.privacy
    asked = {"privacy.delta": (privacy.delta, granted["delta"])} | {
        f"privacy.ceilings.{tier.name.lower()}": (
            privacy.ceilings.get(tier, 0),
            granted["ceilings"][tier],
        )
        for tier in Tier
    }
    value, limit = asked.get(key, (0, 0))
    if value > limit:
        raise Refused(f"the fleet's {key} is {limit:g}; a platform may be stricter, never looser")
