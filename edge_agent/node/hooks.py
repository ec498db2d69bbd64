"""The operator's own commands, run when something changes."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from edge_agent.node.home import Home
from edge_agent.node.locks import locked
from scheduler.emcon import Orders
from store import audit
from store.errors import StoreError
from store.files import write_atomically

TIMEOUT_SECONDS = 60.0


def run(command: str, **variables: object) -> str | None:
    """Returns what went wrong, if anything. Values go in the environment, never into the text."""
    named = {f"EDGE_AGENT_{name.upper()}": str(value) for name, value in variables.items()}
    # Output goes to a file, so that a child left in the background cannot keep us waiting.
    with os.fdopen(os.memfd_create("output"), "w+b") as output:
        process = subprocess.Popen(
            command,
            shell=True,
            env=os.environ | named,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        try:
            status = process.wait(TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"it did not end in {TIMEOUT_SECONDS:.0f} seconds"
        output.seek(max(0, output.seek(0, os.SEEK_END) - 200))
        last_words = " ".join(output.read().decode(errors="replace").split())
    return None if status == 0 else last_words or f"exit status {status}"


def announce_emcon(home: Home) -> str | None:
    """Run `emcon.command` unless it has already succeeded for this level, in this boot."""
    with locked(home.paths.hooks):
        orders = home.orders.read().orders
        if (command := emcon_command_owed(home, orders)) is None:
            return None
        _marker(home).unlink(missing_ok=True)
        fault = run(command, emcon=orders.level.mode, level=orders.level.name)
        if fault is None:
            with suppress(OSError):
                write_atomically(_marker(home), _announced(orders, command), durable=False)
    return fault and f"emcon.command failed: {fault}"


def emcon_command_owed(home: Home, orders: Orders) -> str | None:
    command: str | None = home.own_settings().get("emcon", {}).get("command")
    with suppress(FileNotFoundError):
        if command and _marker(home).read_bytes() == _announced(orders, command):
            return None
    return command or None


def _marker(home: Home) -> Path:
    return home.paths.hooks / "emcon"


def _announced(orders: Orders, command: str) -> bytes:
    return f"{orders.anchor.boot} {orders.level.name} {orders.level.mode} {command}".encode()


def log_emcon_changes(home: Home) -> None:
    """Copy the orders' journal to the audit log. If the store is busy, a later call does it."""
    journal = home.orders.read().journal
    tokens = [token for token, _, _ in journal]
    with suppress(StoreError):
        with home.read() as tx:
            if set(tokens) <= set(tx.fact("emcon_logged", [])):
                return
        with home.write() as tx:
            logged = tx.fact("emcon_logged", [])
            news = [entry for entry in journal if entry[0] not in logged]
            for _, at, message in news:
                audit.record(tx, at, "emcon", message)
            tx.set_fact("emcon_logged", [*logged, *(entry[0] for entry in news)][-200:])
