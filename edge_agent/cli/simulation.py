"""Running a scenario from the command line, and printing what it found."""

import math
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from edge_agent.cli.shared import print_table, say
from edge_agent.errors import BadInput
from edge_agent.simulator import plot
from edge_agent.simulator.scenario import read_scenario
from edge_agent.wording import count
from scheduler.units import HOUR, format_duration, format_size
lazy from edge_agent.simulator.fleet import fleet_of

_DAYS_SHOWN = 15


def run_scenario(path: Path, seed: int, picture: Path | None) -> dict[str, Any]:
    scenario = read_scenario(path)
    if picture and (picture.suffix.lower() not in plot.FORMATS or not picture.parent.is_dir()):
        raise BadInput(f"--plot needs a {', '.join(plot.FORMATS)} file in a folder that exists")

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        days = progress.add_task("Simulating", total=math.ceil(scenario.days))
        with fleet_of(scenario, seed) as fleet:
            report = fleet.run(lambda: progress.advance(days))
    if picture:
        plot.draw(report, picture)
    return report


def print_report(report: dict[str, Any]) -> None:
    days, groups = report["days"], report["groups"]
    say(
        f"{count(report['fleet']['agents'], 'agent')} reached version {report['version']} in "
        f"{days[-1]['day']:g} days, with seed {report['seed']}. All five promises held."
    )
    if struck := sum(report["faults"].values()):
        say(f"{count(struck, 'fault')} struck; --json lists them by kind.")
    print()
    _print_columns([_group(each) for each in groups + [report["fleet"]] * (len(groups) > 1)])
    if report["relays"]:
        _print_columns([_traffic(relay, "sums") for relay in report["relays"]])
    measures = [key for key in ("accuracy", "metric", "loss") if key in days[0]]
    shown = days[:: -math.ceil(len(days) / _DAYS_SHOWN)][::-1]
    print_table(
        ["day", "version", "counted", "on the air", "spent", *measures],
        (
            [
                f"{day['day']:g}",
                day["version"],
                day["updates_counted"],
                format_size(day["bytes_up"] + day["bytes_down"]),
                f"ε {day['epsilon_spent']:.2f}",
                *(f"{day[key]:.3f}" for key in measures),
            ]
            for day in shown
        ),
    )


def _print_columns(columns: list[dict[str, Any]]) -> None:
    print_table(
        ["", *(each.pop("name") for each in columns)],
        ([row, *(c[row] for c in columns)] for row in columns[0]),
    )
    print()


def _group(group: dict[str, Any]) -> dict[str, Any]:
    ended = group["budget_ended_day"]
    return {
        "agents": group["agents"],
        **_traffic(group, "updates"),
        "fewest runs left": group["runs_left"],
        "first budget ended": "not yet" if ended is None else f"day {ended:.1f}",
    }


def _traffic(group: dict[str, Any], noun: str) -> dict[str, Any]:
    wait, stale = group["median_wait_hours"], group["mean_staleness"]

    def airtime(way: str) -> str | None:
        seconds, available = group[f"airtime_{way}_seconds"], group["window_seconds"]
        return f"{format_duration(seconds)} {seconds / available:.1%}" if available else None

    return {
        "name": group["name"],
        f"{noun} made": group["updates_made"],
        "  arrived": group["updates_arrived"],
        "  counted": group["updates_counted"],
        "  refused or too old": group["updates_refused"],
        "  still waiting": group["updates_waiting"],
        "usual time to arrive": None if wait is None else format_duration(wait * HOUR),
        "cycles stale: mean, most": None
        if stale is None
        else f"{stale:.1f}, {group['most_staleness']:.1f}",
        "bytes up": format_size(group["bytes_up"]),
        "bytes down": format_size(group["bytes_down"]),
        "airtime up, of windows": airtime("up"),
        "airtime down": airtime("down"),
    }
