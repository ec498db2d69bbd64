"""What a simulation found, read from the nodes' own stores."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from edge_agent.node import versions
from edge_agent.privacy import ledger
from edge_agent.simulator.host import Host
from edge_agent.simulator.member import Member
from edge_agent.simulator.station import Station
from edge_agent.simulator.workloads import Workload
from scheduler.units import DAY, HOUR
from store import models, outbox, schema
from store.outbox import State


def day(hub: Host, members: Sequence[Member], workload: Workload) -> dict[str, Any]:
    """Totals since the start."""
    with hub.home.read() as tx:
        version = models.newest(tx).number
    arrived = (update for member in members for update in member.arrived())
    budgets = [_budget(member) for member in members]
    return {
        "day": hub.world.now / DAY,
        "version": version,
        "updates_counted": sum(update.state == "counted" for update in arrived),
        "bytes_up": sum(member.air.bytes_up for member in members),
        "bytes_down": sum(member.air.bytes_down for member in members),
        "epsilon_spent": max(epsilon for epsilon, _ in budgets),
        "agents_with_budget": sum(runs > 0 for _, runs in budgets),
        **workload.score(hub.home),
    }


def summary(
    hub: Host, relays: Sequence[Station], members: Sequence[Member], days: list[dict[str, Any]]
) -> dict[str, Any]:
    with hub.home.read() as tx:
        parameters = versions.layout_of(tx).parameters
    agents = list(map(_agent, members))
    names = dict.fromkeys(agent["group"] for agent in agents)
    groups = [_total(name, [agent for agent in agents if agent["group"] == name]) for name in names]
    return {
        "seed": hub.world.seed,
        "parameters": parameters,
        "version": days[-1]["version"],
        "fleet": _total("fleet", agents),
        "groups": groups,
        "relays": list(map(_traffic, relays)),
        "agents": agents,
        "days": days,
        "faults": dict(sorted(hub.world.struck.items())),
        "checked": dict(sorted(hub.world.checked.items())),
    }


def _budget(member: Member) -> tuple[float, int]:
    with member.host.home.read() as tx:
        epsilon = max((block.epsilon_spent for block in tx.all(schema.blocks)), default=0.0)
        return epsilon, ledger.most_runs_left(tx, member.host.home.settings(tx).privacy)


def _traffic(station: Station) -> dict[str, Any]:
    """Between a station and its hub. A relay's updates are its sums."""
    made, arrived, air = station.made(), station.arrived(), station.air
    counted = [update for update in arrived if update.state == "counted"]
    # Only the top hub knows how stale an update is, and it sees a relay's sum.
    staleness = [update.staleness for update in counted if update.staleness is not None]
    queued_at = {row.sequence: row.queued_at for row in made}
    waits = [(update.received[0] - queued_at[update.sequence]) / HOUR for update in arrived]
    too_old_to_mask = sum(row.state == State.EXPIRED and not row.sequence for row in made)
    with station.host.home.read() as tx:
        held = models.numbers(tx)
    return {
        "name": station.host.name,
        "updates_made": len(made),
        "updates_arrived": len(arrived),
        "updates_counted": len(counted),
        "updates_refused": sum(bool(update.reason) for update in arrived) + too_old_to_mask,
        "updates_waiting": sum(row.state in outbox.PENDING for row in made),
        "mean_staleness": _mean(staleness),
        "most_staleness": max(staleness, default=None),
        "median_wait_hours": _median(waits),
        "bytes_up": air.bytes_up,
        "bytes_down": air.bytes_down,
        "airtime_up_seconds": air.seconds_up,
        "airtime_down_seconds": air.seconds_down,
        "window_seconds": air.window_seconds(station.host.world.now),
        "version": held[models.Slot.GLOBAL],
        "deployed": held[models.Slot.DEPLOYED],
    }


def _agent(member: Member) -> dict[str, Any]:
    with member.host.home.read() as tx:
        last_run = tx.find(schema.runs)
    start, (epsilon, runs_left) = member.host.world.start, _budget(member)
    spent_on = (last_run.started[0] - start) / DAY if last_run and not runs_left else None
    return _traffic(member) | {
        "group": member.group.name,
        "epsilon_spent": epsilon,
        "runs_left": runs_left,
        "budget_ended_day": spent_on,
    }


def _total(name: str, agents: list[dict[str, Any]]) -> dict[str, Any]:
    def known(key: str) -> list[float]:
        return [agent[key] for agent in agents if agent[key] is not None]

    summed = [
        key
        for key in agents[0]
        if key.startswith(("updates_", "bytes_")) or key.endswith("_seconds")
    ]
    return {
        "name": name,
        "agents": len(agents),
        **{key: sum(known(key)) for key in summed},
        "mean_staleness": _mean(known("mean_staleness")),
        "most_staleness": max(known("most_staleness"), default=None),
        "median_wait_hours": _median(known("median_wait_hours")),
        "epsilon_spent": max(known("epsilon_spent")),
        "runs_left": min(known("runs_left")),
        "budget_ended_day": min(known("budget_ended_day"), default=None),
    }


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _median(values: Sequence[float]) -> float | None:
    return median(values) if values else None
