"""What a simulation found, read from the nodes' own stores."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from edge_agent.node import versions
from edge_agent.privacy import ledger
from edge_agent.simulator.host import Host
from edge_agent.simulator.member import Member
from edge_agent.simulator.workloads import Workload
from scheduler.units import DAY, HOUR
from store import models, outbox, schema


def day(hub: Host, members: Sequence[Member], workload: Workload) -> dict[str, Any]:
    """Totals since the start."""
    with hub.home.read() as tx:
        version, counted = models.newest(tx).number, tx.all(schema.updates, state="counted")
    budgets = [_budget(member) for member in members]
    return {
        "day": hub.world.now / DAY,
        "version": version,
        "updates_counted": len(counted),
        "bytes_up": sum(member.air.bytes_up for member in members),
        "bytes_down": sum(member.air.bytes_down for member in members),
        "epsilon_spent": max(epsilon for epsilon, _ in budgets),
        "agents_with_budget": sum(runs > 0 for _, runs in budgets),
        **workload.score(hub.home),
    }


def summary(hub: Host, members: Sequence[Member], days: list[dict[str, Any]]) -> dict[str, Any]:
    with hub.home.read() as tx:
        parameters = versions.layout_of(tx).parameters
    agents = [_agent(hub, member) for member in members]
    names = dict.fromkeys(agent["group"] for agent in agents)
    groups = [_total(name, [agent for agent in agents if agent["group"] == name]) for name in names]
    return {
        "seed": hub.world.seed,
        "parameters": parameters,
        "version": days[-1]["version"],
        "fleet": _total("fleet", agents),
        "groups": groups,
        "agents": agents,
        "days": days,
    }


def _budget(member: Member) -> tuple[float, int]:
    with member.host.home.read() as tx:
        epsilon = max((block.epsilon_spent for block in tx.all(schema.blocks)), default=0.0)
        return epsilon, ledger.most_runs_left(tx, member.host.home.settings(tx).privacy)


def _agent(hub: Host, member: Member) -> dict[str, Any]:
    home, air, world = member.host.home, member.air, hub.world
    with hub.home.read() as tx:
        arrived = tx.all(schema.updates, peer_id=home.identity.public.node_id)
    with home.read() as tx:
        made = {row.sequence: row for row in tx.all(schema.outbox, kind="update")}
        held, last_run = models.numbers(tx), tx.find(schema.runs)
    states, (epsilon, runs_left) = Counter(update.state for update in arrived), _budget(member)
    staleness = [update.staleness for update in arrived if update.state == "counted"]
    waits = [(update.received[0] - made[update.sequence].queued_at) / HOUR for update in arrived]
    spent_on = (last_run.started[0] - world.start) / DAY if last_run and not runs_left else None
    return {
        "name": member.host.name,
        "group": member.group.name,
        "updates_made": len(made),
        "updates_arrived": len(arrived),
        "updates_counted": states["counted"],
        "updates_refused": sum(bool(update.reason) for update in arrived),
        "updates_waiting": sum(row.state in outbox.PENDING for row in made.values()),
        "mean_staleness": _mean(staleness),
        "most_staleness": max(staleness, default=None),
        "median_wait_hours": _median(waits),
        "bytes_up": air.bytes_up,
        "bytes_down": air.bytes_down,
        "airtime_up_seconds": air.seconds_up,
        "airtime_down_seconds": air.seconds_down,
        "window_seconds": air.window_seconds(world.now),
        "epsilon_spent": epsilon,
        "runs_left": runs_left,
        "budget_ended_day": spent_on,
        "version": held[models.Slot.GLOBAL],
        "deployed": held[models.Slot.DEPLOYED],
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
