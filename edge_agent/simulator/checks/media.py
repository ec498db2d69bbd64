"""Every stick that a node writes or reads, against membership."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from edge_agent.simulator.host import Host
from edge_agent.simulator.station import Station
from store import schema
from transport import bundle, courier


def files_on(stick: Path) -> list[Path]:
    return sorted(stick.rglob("*.bundle"))


class Media:
    def __init__(self, stations: Sequence[Station]) -> None:
        self._stations = stations
        self._written: set[bytes] = set()

    def written(self, host: Host, stick: Path) -> None:
        peers = {peer_id.hex() for peer_id in self._peers(host)}
        for path in courier.left_by(stick, host.home.identity.public.node_id):
            if path.parent.name not in peers:
                how = f"{host.name} wrote to a stick for a node that is revoked, or not its peer"
                raise host.world.broken("members only", how)
            self._written.add(bundle.bundle_id(path.read_bytes()))

    @contextmanager
    def reading(self, host: Host, stick: Path) -> Iterator[None]:
        with host.home.read() as tx:
            last = tx.find(schema.inbox)
        yield
        host.world.checked["sticks"] += 1
        with host.home.read() as tx:
            recent = tx.latest(schema.inbox, len(files_on(stick)))
        for entry in (entry for entry in recent if last is None or entry.id > last.id):
            if entry.peer_id not in self._peers(host):
                how = f"{host.name} took a revoked node's {entry.kind} from a stick"
                raise host.world.broken("members only", how)
            if entry.bundle_id not in self._written:
                how = f"{host.name} took a damaged or forged {entry.kind} from a stick"
                raise host.world.broken("members only", how)

    def _peers(self, host: Host) -> set[bytes]:
        """One that was revoked is not told, so it still has its hub."""
        above = (each.hub for each in self._stations if each.host is host)
        below = (each.host for each in self._stations if each.hub is host and not each.revoked)
        return {peer.home.identity.public.node_id for peer in (*above, *below)}
