"""The operator's own commands, run when something changes."""

import os
import signal
import subprocess
from contextlib import suppress

from edge_agent.node.home import Home
from edge_agent.node.locks import locked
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
    """Run `emcon.command` if the level is not the one that it was last run for in this boot."""
    command = home.own_settings().get("emcon", {}).get("command")
    if not command:
        return None
    marker = home.paths.hooks / "emcon"
    with locked(home.paths.hooks):
        orders = home.orders.read().orders
        state = f"{orders.anchor.boot} {orders.level.name} {orders.level.mode} {command}".encode()
        if marker.exists() and marker.read_bytes() == state:
            return None
        marker.unlink(missing_ok=True)
        fault = run(command, emcon=orders.level.mode, level=orders.level.name)
        if fault is None:
            with suppress(OSError):
                write_atomically(marker, state, durable=False)
    return fault and f"emcon.command failed: {fault}"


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
