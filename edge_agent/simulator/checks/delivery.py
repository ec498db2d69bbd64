"""What each agent and relay believes of its updates, against what its hub did with them."""

from collections import Counter
from collections.abc import Iterator

from edge_agent.simulator.member import Member
from edge_agent.simulator.station import Station
from store import outbox, schema
from store.outbox import State


def audit(station: Station) -> None:
    if fault := next(_faults(station), None):
        raise station.host.world.broken("delivery", f"for {station.host.name}, {fault}")


def _faults(station: Station) -> Iterator[str]:
    made, arrived = station.made(), station.arrived()
    with station.host.home.read() as tx:
        finished = len(tx.all(schema.runs, state="finished"))
    if isinstance(station, Member) and finished != len(made):
        yield f"{finished} runs finished as {len(made)} updates"
    numbered = {row.sequence: row for row in made if row.sequence}
    for sequence, copies in Counter(update.sequence for update in arrived).items():
        if copies > 1:
            yield f"update {sequence} was taken in twice"
        if sequence not in numbered:
            yield f"its hub has an update {sequence} that it has no record of"
    at_hub = {update.sequence: update for update in arrived}
    for sequence, row in numbered.items():
        if row.state in outbox.PENDING:
            continue
        update = at_hub.get(sequence)
        hub_says = update.state.replace("baseless", "refused") if update else "unknown"
        if not (row.reason and update and row.state in (State.DELIVERED, hub_says)):
            yield f"update {sequence} is {row.state} there, and {hub_says} at its hub"
