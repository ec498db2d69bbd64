"""Account for every byte on the air in the fleet task: `python benchmarks/link_round.py`.

The simulator runs the fleet task's windows with a model of its size, and no one-way pushes. A
round is one update that arrives.
"""

from collections import Counter
from collections.abc import Iterator
from unittest.mock import patch

from link_tables import Row, Tables, parser_for

from edge_agent.settings import validated
from edge_agent.simulator.air import Air
from edge_agent.simulator.fleet import fleet_of
from edge_agent.simulator.scenario import Scenario
from transport import bundle
from transport.link import IP_UDP_HEADER_BYTES
from transport.peer import Peer
from transport.wire import Message

PARAMETERS = 26_010
BODIES = "Bodies of updates and models"
FRAMING = "Their sealing"
OTHER_BUNDLES = "Other bundles, sealed"
IP_UDP = "IP and UDP headers of data"
HEADERS = "The link's headers and padding of data"
FEEDBACK = "Receipts and reports"
HELLOS = "Hellos"
RENEWALS = "Renewals of the lease"
MISSED = "Anything sent into a missed window"
PARTS = (BODIES, FRAMING, OTHER_BUNDLES, IP_UDP, HEADERS, FEEDBACK, HELLOS, RENEWALS, MISSED)


def scenario(days: int) -> Scenario:
    agents = {
        "count": 10,
        "windows": [{"length": "20m", "every": "12h", "rate": "9.6kbit"}],
        "link": {"round_trip": "1.5s", "missed_windows": 0.2},
    }
    settings = {"push": {"bytes_per_day": 0}}
    fields = {"days": days, "model": {"parameters": PARAMETERS}, "settings": settings}
    return validated(Scenario, fields | {"agents": [agents]}, "the fleet task")


def parts_of(message: Message, size: int) -> dict[str, int]:
    """All of a data datagram counts as headers here. Bundles are taken out as they are opened."""
    if message.cargo and message.cargo.position:
        return {IP_UDP: IP_UDP_HEADER_BYTES, HEADERS: size - IP_UDP_HEADER_BYTES}
    if message.receipts or message.report or message.cargo:
        return {FEEDBACK: size}
    return {HELLOS if message.asks else RENEWALS: size}


def account(days: int, seed: int) -> Iterator[Row]:
    tally: Counter[str] = Counter()
    messages: dict[bytes, Message] = {}
    seal, carry, unseal = Peer._seal, Air.carry, bundle.unseal

    def sealing(peer, message, session):
        datagram = seal(peer, message, session)
        messages[datagram] = message
        return datagram

    def carrying(air, datagram, *, up):
        carry(air, datagram, up=up)
        size = len(datagram) + IP_UDP_HEADER_BYTES
        tally.update({MISSED: size} if air._missed else parts_of(messages[datagram], size))

    def unsealing(recipient, sender, data):
        kind, body = unseal(recipient, sender, data)
        tally[HEADERS] -= len(data)
        if kind in ("update", "model"):
            tally.update({BODIES: len(body), FRAMING: len(data) - len(body)})
        else:
            tally[OTHER_BUNDLES] += len(data)
        return kind, body

    with (
        fleet_of(scenario(days), seed) as fleet,
        patch.object(Peer, "_seal", sealing),
        patch.object(Air, "carry", carrying),
        patch.object(bundle, "unseal", unsealing),
    ):
        total = fleet.run()["fleet"]
    if tally.total() != total["bytes_up"] + total["bytes_down"]:
        raise SystemExit("the parts do not add up to what the simulator counted")
    rounds = total["updates_arrived"]
    yield from ([part, tally[part] / rounds] for part in PARTS)
    yield ["All but the bodies", (tally.total() - tally[BODIES]) / rounds]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--days", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    title = "Bytes on the air a round, both directions"
    Tables(options.json).add("round", title, ["Part", "Bytes"], account(options.days, options.seed))


if __name__ == "__main__":
    main()
