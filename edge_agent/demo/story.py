"""The demo's plot: learn, lose one agent to silence and one to a crash, and learn on."""

import select
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.live import Live

from edge_agent.demo import display
from edge_agent.demo.cast import LINK, NAMES, PERIOD_SECONDS, WINDOW_SECONDS, Agent, Cast
from edge_agent.errors import Failure
from edge_agent.node import emcon, versions
from edge_agent.node.home import Home
from scheduler.emcon import OPEN, SILENT
from scheduler.units import format_rate, format_size
from store import models, outbox, schema
from store.models import Slot

_LAST_VERSION = 7
_LONGEST_SECONDS = 90.0
_SILENT_SECONDS, _DEAD_SECONDS = 9.0, 3.0
_TICK_SECONDS, _LOOK_SECONDS, _DRAW_SECONDS = 0.01, 0.1, 0.5

Tell = Callable[[str], None]


def run_demo() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    console, began = Console(highlight=False), time.monotonic()
    console.print(
        f"A hub and {len(NAMES)} agents learn handwritten digits. No record leaves its agent.\n"
        f"Each has {WINDOW_SECONDS:g}s of every {PERIOD_SECONDS:g}s on a "
        f"{format_rate(LINK.rate_bps)} link that loses {LINK.loss:.0%} of packets.\n"
    )
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="edge-agent-demo-"))
        cast = Cast(Path(folder), cleanup)
        first = _accuracy(cast, cast.hub.home, Slot.GLOBAL)
        _play(cast, console, began)
        _conclude(cast, console, first)


def _play(cast: Cast, console: Console, began: float) -> None:
    def tell(news: str) -> None:
        console.print(f"{time.monotonic() - began:4.0f}s  {news}")

    plots = [_silence(cast.agents[0], tell), _crash(cast.agents[1], tell)]
    ports = [port for agent in cast.agents for port in (agent.radio.near, agent.radio.far)]
    version, accuracy, looked, drawn = -1, 0.0, 0.0, 0.0
    with Live(console=console, auto_refresh=False) as live:
        while (seconds := time.monotonic() - began) < _LONGEST_SECONDS:
            select.select(ports, [], [], _TICK_SECONDS)
            for agent in cast.agents:
                agent.radio.relay()
            if seconds < looked + _LOOK_SECONDS:
                continue
            looked, plots = seconds, [plot for plot in plots if next(plot, False)]
            if seconds < drawn + _DRAW_SECONDS:
                continue
            drawn = seconds
            for process in (cast.hub, *(agent.process for agent in cast.agents)):
                process.check()
            if (newest := _held(cast.hub.home, Slot.GLOBAL)) != version:
                version, accuracy = newest, _accuracy(cast, cast.hub.home, Slot.GLOBAL)
                tell(f"The hub publishes version {version}: {accuracy:.1%} on unseen digits.")
            live.update(display.screen(cast, seconds, version, accuracy), refresh=True)
            deployed = min(_held(agent.process.home, Slot.DEPLOYED) for agent in cast.agents)
            if not plots and deployed >= _LAST_VERSION:
                return


def _silence(agent: Agent, tell: Tell) -> Iterator[bool]:
    home = agent.process.home
    update = yield from _transfer(agent, sequence=2)
    emcon.set_standing(home.orders, SILENT)
    home.paths.ring()
    agent.radio.relay()  # What left before the order is still on its way.
    before = agent.radio.datagrams_up
    tell(f"[yellow]{agent.name} is ordered silent in the middle of a transfer.")
    yield from _wait(_SILENT_SECONDS)
    if leaked := agent.radio.datagrams_up - before:
        raise Failure(f"{agent.name} sent {leaked} packets under silence")
    emcon.set_standing(home.orders, OPEN)
    home.paths.ring()
    tell(f"[yellow]{agent.name} may speak again. It sent {leaked} packets in {_SILENT_SECONDS:g}s.")
    yield from _arrival(agent, update, tell)


def _crash(agent: Agent, tell: Tell) -> Iterator[bool]:
    update = yield from _transfer(agent, sequence=3)
    agent.process.stop(signal.SIGKILL)
    tell(f"[red]{agent.name} is killed in the middle of a transfer.")
    yield from _wait(_DEAD_SECONDS)
    agent.process.start()
    tell(f"[red]{agent.name} is started again.")
    yield from _arrival(agent, update, tell)


def _transfer(agent: Agent, sequence: int) -> Generator[bool, None, int]:
    """Wait until this update, or a later one, is on its way."""
    while True:
        with agent.process.home.read() as tx:
            begun = outbox.pending(tx, kind="update", begun=True)
        if begun and begun[0].sequence >= sequence:
            return int(begun[0].id)
        yield True


def _arrival(agent: Agent, update: int, tell: Tell) -> Iterator[bool]:
    while True:
        with agent.process.home.read() as tx:
            if tx.get(schema.outbox, id=update).state not in outbox.PENDING:
                break
        yield True
    tell(f"{agent.name}'s interrupted update has reached the hub.")


def _wait(seconds: float) -> Iterator[bool]:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        yield True


def _held(home: Home, slot: Slot) -> int:
    with home.read() as tx:
        return models.numbers(tx)[slot]


def _accuracy(cast: Cast, home: Home, slot: Slot) -> float:
    with home.read() as tx:
        version = models.held_in(tx, slot)
        weights = versions.load(tx, version).weights()
    return cast.learner.score_dataset(weights, cast.test).summary


def _conclude(cast: Cast, console: Console, first: float) -> None:
    version = _held(cast.hub.home, Slot.GLOBAL)
    if version == 0:
        raise Failure(f"no round closed in {_LONGEST_SECONDS:g}s; is this machine very busy?")
    transfers, epsilon = 0, 0.0
    for home in (cast.hub.home, *(agent.process.home for agent in cast.agents)):
        with home.read() as tx:
            transfers += len(tx.all(schema.inbox, kind=("update", "model")))
            epsilon = max([epsilon, *(block.epsilon_spent for block in tx.all(schema.blocks))])
    sent, floats = sum(agent.radio.bytes for agent in cast.agents), 4 * cast.parameters * transfers
    console.print(
        f"\n\nAccuracy  {first:.1%} at first, {_accuracy(cast, cast.hub.home, Slot.GLOBAL):.1%} "
        f"at version {version}, on {len(cast.test)} unseen digits\n"
        f"Privacy   no record has spent more than ε = {epsilon:.2f} of 8\n"
        f"Bytes     {format_size(sent)} on the air, with every header and repair\n"
        f"          {format_size(floats)} for the same {transfers} transfers as float32: "
        f"{floats / sent:.1f} times as much"
    )
