"""The daemon: a node on a real socket and clock, with a worker process when one is due."""

import gc
import logging
import math
import os
import select
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from edge_agent.agent import data, deployment
from edge_agent.errors import Failure, Refused
from edge_agent.faults import as_failure
from edge_agent.hub.attested import Attester, Image
from edge_agent.hub.enrol import USUAL_LISTEN
from edge_agent.launch import Worker
from edge_agent.node import disk, hooks
from edge_agent.node.gate import LOOKUP_SECONDS
from edge_agent.node.home import Home, is_hub, is_relay, is_secure
from edge_agent.node.locks import locked
from edge_agent.node.node import Node
from edge_agent.roles import role_of
from store import schema
from store.errors import StoreError
from transport.errors import TransportError
from transport.udp import Port, split_address

log = logging.getLogger(__name__)

# A sleep does not notice a clock step or a suspend, so none is long.
_LONGEST_SLEEP = 2.0
_RETRY_SECONDS = 2.0
_LONGEST_WORKER_REST = 900.0
_WATCHDOG_SECONDS = 10.0
_USUAL_GC_THRESHOLD = 700  # The command line raises it, which suits only a short life.


def run(home: Home, image: Image | None = None) -> None:
    with ExitStack() as stack:
        home.paths.require_node()
        try:
            stack.enter_context(locked(home.paths.folder, wait=False))
        except BlockingIOError:
            raise Refused(f"a daemon is already running on {home.paths.folder}") from None
        os.environ["RES_OPTIONS"] = f"timeout:{LOOKUP_SECONDS:.0f} attempts:1"
        gc.set_threshold(_USUAL_GC_THRESHOLD)
        disk.sweep(home)
        _require_sound_store(home, is_attested=image is not None)
        home.reload_keys()  # Keys that cannot be read stop it before it changes anything.
        attester = Attester(home, image)
        port = _open_port(home)
        stack.callback(port.close)
        Daemon(home, port, attester).serve()


class Daemon:
    def __init__(self, home: Home, port: Port, attester: Attester) -> None:
        self._home = home
        self._attester = attester
        self._port = port
        self._start_node()
        self._stopping = False
        self._worker: Worker | None = None
        self._worker_rest = 0.0
        self._worker_allowed_at = 0.0
        self._announcer = hooks.EmconAnnouncer(home)
        self._attended_at = -math.inf
        self._last_fault = ""
        self._pinged_at = -math.inf
        self._reserve, self._had_room = 0, True
        with suppress(FileExistsError):
            os.mkfifo(home.paths.doorbell, 0o600)
        self._doorbell = os.open(home.paths.doorbell, os.O_RDWR | os.O_NONBLOCK)
        with home.read() as tx:
            self._echoed = max((entry.id for entry in tx.latest(schema.audit, 1)), default=0)

    def serve(self) -> None:
        signal.set_wakeup_fd(self._doorbell)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        # Even with a full disk it starts, to keep time and to work the radio's switch.
        with suppress(StoreError), self._home.write() as tx:
            self._home.log(tx, "daemon", f"started, on UDP port {self._port.number}")
            if not is_hub(tx) and not deployment.file_is_intact(self._home, tx):
                tx.set_fact("published", None)
        with self._surviving():
            data.finish_erasing(self._home)
        _notify_systemd("READY=1")
        try:
            while not self._stopping:
                self._turn()
        finally:
            _notify_systemd("STOPPING=1")
            if self._worker:
                self._worker.stop()
            with self._surviving():
                self._node.stop()
            self._announcer.stop()
        with suppress(StoreError), self._home.write() as tx:
            self._home.log(tx, "daemon", "stopped")

    def _turn(self) -> None:
        wake_at = self._home.clock().uptime + _RETRY_SECONDS
        level, plans = self._node.level, self._node.plans_made
        with self._surviving():
            if self._attester.attend():
                self._node.notice_change()
        with self._surviving():
            wake_at = min(self._node.advance(), self._start_worker())
            if self._node.plans_made != plans:
                self._keep_house()
        now = self._home.clock().uptime
        if self._node.level != level or now - self._attended_at >= _RETRY_SECONDS:
            self._attended_at = now
            with self._surviving():
                self._attend_to_emcon()
            with self._surviving():
                self._attend_to_disk()
        if now - self._pinged_at > _WATCHDOG_SECONDS:
            self._pinged_at = now
            _notify_systemd("WATCHDOG=1")

        sources: list[Port | Worker | int] = [
            self._port,
            self._doorbell,
            *filter(None, [self._worker]),
        ]
        ready, _, _ = select.select(sources, [], [], min(max(0.0, wake_at - now), _LONGEST_SLEEP))
        with self._surviving():
            if self._doorbell in ready:
                os.read(self._doorbell, 4096)
                self._node.notice_change()
                if self._who() != self._started_as:
                    self._node.stop()
                    self._start_node()
            if self._worker in ready:
                self._collect_worker()
            if self._port in ready:
                self._node.receive_all(list(self._port.receive()))

    def _start_worker(self) -> float:
        """Returns when to look again."""
        due_at = max(self._node.work_at, self._worker_allowed_at)
        if self._worker is None and due_at <= self._home.clock().uptime:
            self._worker = Worker(self._home, "due")
        return math.inf if self._worker else due_at

    def _collect_worker(self) -> None:
        assert self._worker
        worker, self._worker, fault = self._worker, None, None
        self._node.notice_change()
        try:
            worker.result()
            self._worker_rest = 0.0
        except Failure as failure:
            fault = str(failure)
            self._worker_rest = min(_LONGEST_WORKER_REST, 2 * self._worker_rest or _RETRY_SECONDS)
        self._worker_allowed_at = self._home.clock().uptime + self._worker_rest
        with self._home.write() as tx:
            if fault != tx.fact("worker_fault"):
                tx.set_fact("worker_fault", fault)
                self._home.log(tx, "worker", fault or "working again")

    def _keep_house(self) -> None:
        self._last_fault = ""
        hooks.log_emcon_changes(self._home)
        with self._home.read() as tx:
            self._reserve = disk.reserve(self._home, tx)
            news = [entry for entry in tx.latest(schema.audit, 20) if entry.id > self._echoed]
        for entry in reversed(news):
            log.info("%s: %s", entry.event, entry.message)
            self._echoed = entry.id

    def _attend_to_emcon(self) -> None:
        """Apart from planning, so that a fault there cannot leave a radio on through silence."""
        if fault := self._announcer.attend():
            log.error("%s", fault)
            with self._home.write() as tx:
                if [entry.message for entry in tx.latest(schema.audit, 1)] != [fault]:
                    self._home.log(tx, "hook", fault)

    def _attend_to_disk(self) -> None:
        """Nobody rings when room is made, or when another program takes it."""
        has_room = disk.make_room(self._home, self._reserve)
        if has_room != self._had_room:
            self._had_room = has_room
            self._node.notice_change()
            if has_room:
                self._worker_rest = self._worker_allowed_at = 0.0
            news = "has room again" if has_room else "is nearly full; make room"
            log.warning("the disk %s", news)

    def _who(self) -> tuple[bytes, bool, bool]:
        """What a node is built around: its id, and what decides its role."""
        self._home.reload_keys()
        with self._home.read() as tx:
            return self._home.identity.public.node_id, is_relay(tx), is_secure(tx)

    def _start_node(self) -> None:
        self._started_as = self._who()
        home, port = self._home, self._port
        self._node = Node(home, role_of(home), port.send, port.look_up, port.backlog.seconds)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A full disk or a bad setting may pass, so the daemon stays, and says it once."""
        try:
            yield
        except Exception as error:
            if str(error) != self._last_fault:
                self._last_fault = str(error)
                failure = as_failure(error)
                log.error("%s", failure or "unexpected fault", exc_info=None if failure else error)


def _require_sound_store(home: Home, *, is_attested: bool) -> None:
    try:
        home.database.check()
    except Failure, StoreError:
        # The service starts it again every few seconds, so timed orders still reach the radio.
        if not is_attested and (fault := hooks.announce_emcon(home)):
            log.error("%s", fault)
        raise


def _open_port(home: Home) -> Port:
    """An agent keeps the port that it first got, since the hub sends there during silence."""
    with home.read() as tx:
        listen = home.settings(tx).link.listen or (USUAL_LISTEN if is_hub(tx) else "0.0.0.0:0")
        (host, number), kept = split_address(listen), tx.fact("port", 0)
    try:
        port = Port((host, number or kept))
    except TransportError as error:
        if number:
            raise Failure(str(error)) from None
        port = Port((host, 0))
    with suppress(StoreError), home.write() as tx:
        tx.set_fact("port", port.number)
    return port


def _notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(message.encode(), address.replace("@", "\0", address[0] == "@"))
