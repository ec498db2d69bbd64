"""The operator's own commands, run when something changes."""

import math
import os
import signal
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from edge_agent.errors import BadInput
from edge_agent.node.home import Home
from edge_agent.node.locks import locked
from scheduler.emcon import Level, Orders
from store import audit
from store.errors import StoreError
from store.files import write_atomically
lazy from edge_agent.node import memory

TIMEOUT_SECONDS = 60.0
_RETRY_SECONDS = 30.0


def run(home: Home, command: str, **variables: object) -> str | None:
    """Returns what went wrong, if anything. Values go in the environment, never into the text."""
    if home.guest:
        return "an attested hub runs no command from its settings, which its host can write"
    named = {f"EDGE_AGENT_{name.upper()}": str(value) for name, value in variables.items()}
    # Output goes to a file, so that a child left in the background cannot keep us waiting.
    with memory.unnamed_file() as output:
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
        _mark(home, "running", command)
        fault = run(home, command, emcon=orders.level.mode, level=orders.level.name)
        if fault is None:
            _mark(home, _state(orders), command)
    return fault and f"emcon.command failed: {fault}"


def emcon_command_owed(home: Home, orders: Orders) -> str | None:
    last_state = last_command = ""
    with suppress(FileNotFoundError):
        last_state, _, last_command = _marker(home).read_text().partition("\n")
    try:
        command: str | None = home.own_settings().get("emcon", {}).get("command")
    except BadInput:
        command = last_command  # A typo in the settings must not leave the radio on.
    return command if command and (last_state, last_command) != (_state(orders), command) else None


def _marker(home: Home) -> Path:
    return home.paths.hooks / "emcon"


def _mark(home: Home, state: str, command: str) -> None:
    try:
        write_atomically(_marker(home), f"{state}\n{command}".encode(), durable=False)
    except OSError:
        _marker(home).unlink(missing_ok=True)


def _state(orders: Orders) -> str:
    return f"{orders.anchor.boot} {orders.level.name} {orders.level.mode}"


class EmconAnnouncer:
    """Runs `emcon.command` for the daemon, on a thread, so that a slow modem stalls nothing."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[str | None] | None = None
        self._tried: tuple[Level | None, float] = None, -math.inf

    def attend(self) -> str | None:
        """Call often. Returns the fault of a try that has just failed."""
        if self._running is not None:
            if not self._running.done():
                return None
            finished, self._running = self._running, None
            if fault := finished.result():
                return fault
        orders = self._home.orders.read().orders
        level, retry_at = self._tried
        if (orders.level != level or orders.anchor.uptime >= retry_at) and emcon_command_owed(
            self._home, orders
        ):
            self._tried = orders.level, orders.anchor.uptime + _RETRY_SECONDS
            self._running = self._thread.submit(announce_emcon, self._home)
        return None

    def stop(self) -> None:
        self._thread.shutdown()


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
