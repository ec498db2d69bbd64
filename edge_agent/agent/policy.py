"""The fleet's settings on an agent. Only a grant can change the privacy ceilings."""

from typing import Any

from edge_agent.errors import BadInput
from edge_agent.node.home import Home
from edge_agent.node.messages import Policy
from edge_agent.settings import FLEET_SECTIONS, resolve
from store.transaction import Transaction

_PINNED = ("ceilings", "delta")


def take_policy(home: Home, tx: Transaction, policy: Policy) -> None:
    if set(policy.settings) != set(FLEET_SECTIONS):
        raise BadInput("a policy holds the fleet's settings, and nothing else")
    if policy.serial > tx.fact("policy_serial"):
        offered = resolve(policy.settings, None, "the policy").for_fleet()
        _keep(tx, Policy(policy.serial, offered), pinned_by=tx.fact("policy"))
        home.log(tx, "policy", "the hub changed the fleet's settings; `config show` lists them")


def take_granted(tx: Transaction, granted: Policy) -> None:
    """An old grant, used again, must not undo what the hub has sent since."""
    held = Policy(tx.fact("policy_serial", -1), tx.fact("policy"))
    _keep(tx, max(granted, held, key=lambda policy: policy.serial), pinned_by=granted.settings)


def _keep(tx: Transaction, policy: Policy, pinned_by: dict[str, Any]) -> None:
    pinned = {key: pinned_by["privacy"][key] for key in _PINNED}
    tx.set_fact("policy", policy.settings | {"privacy": policy.settings["privacy"] | pinned})
    tx.set_fact("policy_serial", policy.serial)
