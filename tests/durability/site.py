"""A folder of homes and sticks, worked by the real commands and links in this one process."""

import gc
import io
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import cache

import typer

from edge_agent.cli.main import app
from edge_agent.errors import Failure
from edge_agent.faults import as_failure
from edge_agent.node.home import Home
from edge_agent.node.node import Node
from edge_agent.roles import role_of
from tests.durability import disk, promises
from tests.support import FakeClock

_LINK_SECONDS, _LINK_FAULTS = 600, 4
_COMMAND = cache(typer.main.get_command)


class Site:
    """`told` holds what a home knew each time that it sent or spent, by the calls made so far."""

    def __init__(self, folder):
        self.folder, self.inputs = folder / "disk", folder / "inputs"
        self.inputs.mkdir(parents=True)
        self._homes = {}
        self.restore({})

    def __truediv__(self, name):
        return self.folder / name

    def __getitem__(self, name):
        if name not in self._homes:
            self._homes[name] = Home(self / name, self._clock)
        return self._homes[name]

    def restore(self, tree):
        """Every process has ended, and the disk holds this."""
        while self._homes:
            self._homes.popitem()[1].close()
        gc.collect()  # A command leaves its database for the end of its process to close.
        self.told, self._clock = [], FakeClock()
        self._clock.wall = time.time()  # The commands have the real one.
        disk.write_tree(self.folder, tree)

    def homes(self):
        found = (self[path.name] for path in sorted(self.folder.iterdir()) if path.is_dir())
        homes = [home for home in found if home.exists]
        for home in homes:
            home.__dict__.pop("identity", None)  # as a new process would read it
        return sorted(homes, key=lambda home: home.paths.folder.name != "hub")

    def tell(self, home):
        facts = promises.achieved([home])
        if not any(facts <= earlier for _, earlier in self.told):
            self.told.append((disk.calls_so_far(), facts))

    def run(self, name, *words):
        printed, words = io.StringIO(), ["--home", *map(str, (self / name, *words))]
        with redirect_stdout(printed), redirect_stderr(printed):
            status = _COMMAND(app).main(words, standalone_mode=False)
        if status:
            raise Failure(printed.getvalue())

    def link(self, caller, called, until):
        """Two nodes, which outlive faults as their daemons would, or are started again."""
        ends = {("127.0.0.1", 1): self[caller], ("127.0.0.1", 4720): self[called]}
        inboxes, faults = {address: [] for address in ends}, 0

        def node_at(source):
            def emit(datagram, address):
                self.tell(ends[source])
                inboxes[address].append((datagram, source))

            return Node(ends[source], role_of(ends[source]), emit, str)

        nodes, deadline = {}, self._clock.uptime + _LINK_SECONDS
        while len(nodes) < len(ends) or not until(self):
            if self._clock.uptime > deadline or faults > _LINK_FAULTS:
                raise Failure("the link got nowhere")
            wake_at = deadline + 1
            for address in ends:
                arrivals, inboxes[address] = inboxes[address], []
                try:
                    node = nodes[address] = nodes.get(address) or node_at(address)
                    node.receive_all(arrivals)
                    wake_at = min(wake_at, node.advance())
                except Exception as error:
                    if as_failure(error) is None:
                        raise
                    faults, wake_at = faults + 1, 0
            waits = not any(inboxes.values())
            self._clock.advance(max(0.01, waits * (wake_at - self._clock.uptime)))
        for node in nodes.values():
            node.stop()
