"""Which model is in use, and the file that other programs load it from."""

import hashlib

from edge_agent.errors import Refused
from edge_agent.node import hooks, versions
from edge_agent.node.home import Home, require_agent, require_fleet
from edge_agent.node.locks import locked
from store import models
from store.files import SHARED, write_atomically
from store.models import Slot
from store.transaction import Transaction


def is_automatic(home: Home, tx: Transaction) -> bool:
    return home.settings(tx).deploy.automatic and not tx.fact("deploy_held")


def awaits_trial(home: Home, tx: Transaction) -> bool:
    newest = models.newest(tx)
    passed_over = newest.passed_trial and newest.number != models.numbers(tx)[Slot.DEPLOYED]
    return newest.passed_trial is None or (passed_over and is_automatic(home, tx))


def is_unpublished(tx: Transaction) -> bool:
    deployed = models.version_in(tx, Slot.DEPLOYED)
    return deployed is not None and tx.fact("published", [None])[0] != deployed.signature


def file_is_intact(home: Home, tx: Transaction) -> bool:
    try:
        with home.paths.deployed.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").digest()
    except FileNotFoundError:
        return False
    return bool(found == tx.fact("published", [None, None])[1])


def deploy(home: Home, tx: Transaction, number: int, *, outgoing_is_good: bool) -> None:
    outgoing = models.numbers(tx)[Slot.DEPLOYED]
    if outgoing != number:
        if outgoing_is_good:
            models.point(tx, Slot.LAST_GOOD, outgoing)
        models.point(tx, Slot.DEPLOYED, number)
        home.log(tx, "deploy", f"deployed version {number} in place of {outgoing}")


def roll_back(home: Home) -> int:
    """Go back to the last good model, and stay there until the operator deploys another."""
    with home.write() as tx:
        require_agent(tx)
        require_fleet(tx)
        held = models.numbers(tx)
        if held.get(Slot.LAST_GOOD, held[Slot.DEPLOYED]) != held[Slot.DEPLOYED]:
            versions.load(tx, models.held_in(tx, Slot.LAST_GOOD))
            deploy(home, tx, held[Slot.LAST_GOOD], outgoing_is_good=False)
            tx.set_fact("deploy_held", True)
            home.log(tx, "deploy", "rolled back; new models wait for `edge-agent model deploy`")
        elif not (tx.fact("deploy_held") and is_unpublished(tx)):  # or else one was cut short
            raise Refused(f"there is no good model before version {held[Slot.DEPLOYED]} to go to")
    publish(home)
    return held[Slot.LAST_GOOD]


def publish(home: Home) -> None:
    """Bring the file into line with the store. After a cut at any point, calling again mends it."""
    with locked(home.paths.deployed.parent):
        with home.read() as tx:
            deployed = models.version_in(tx, Slot.DEPLOYED)
            if deployed is None or (not is_unpublished(tx) and file_is_intact(home, tx)):
                return
            data, command = versions.export(tx, deployed), home.settings(tx).deploy.command
        write_atomically(home.paths.deployed, data, mode=SHARED, durable=home.durable)
        fault = command and hooks.run(
            home, command, model=home.paths.deployed, version=deployed.number
        )
        with home.write() as tx:
            tx.set_fact("published", [deployed.signature, hashlib.sha256(data).digest()])
            if fault:
                home.log(tx, "deploy", f"deploy.command failed: {fault}")
