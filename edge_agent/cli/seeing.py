"""Commands that show how a node is: status, plan, doctor and log."""

from typing import Annotated, Any

import typer

from edge_agent.cli.shared import (
    Json,
    describe_relaying,
    group,
    home_of,
    looking,
    print_findings,
    print_json,
    print_table,
    say,
)
from edge_agent.wording import capitalised, count, short_time
from scheduler.units import DAY, format_duration, format_rate, format_size
lazy from edge_agent.node.emcon import describe_level
lazy from edge_agent.node.hooks import log_emcon_changes
lazy from edge_agent.views import plan as plan_view
lazy from edge_agent.views import status as status_view
lazy from edge_agent.views.doctor import examine
lazy from edge_agent.views.outlook import describe_window
lazy from scheduler.times import iso
lazy from store import audit, schema

app = group("")


@app.command()
def status(context: typer.Context, as_json: Json = False) -> None:
    """Can this node transmit, what waits, and what needs doing."""
    with looking(context) as outlook:
        fields, window = status_view.status(outlook), outlook.next_window
    if as_json:
        return print_json(fields)

    ability = (
        "can transmit now" if fields["can_transmit"] else f"cannot transmit: {fields['why_not']}"
    )
    relay = fields.get("relay")
    if relay and relay["answers_agents"] and not fields["can_transmit"]:
        ability = f"answers its agents, but cannot call its hub: {fields['why_not']}"
    say(f"{fields['name']} {ability}.")
    print()
    orders, waiting = outlook.orders, fields["outbox"]
    timed = f"; {count(len(orders.timed), 'timed order')}" if orders.timed else ""
    none = "none" if outlook.needs_window else "none needed; a hub is always reachable"
    usable = outlook.next_usable
    lost = window and usable and usable.start > window.start
    lines = {
        "EMCON": describe_level(orders.level) + timed,
        "Window": describe_window(window, outlook.now) if window else none,
        "Usable": lost and usable and f"after silence: {describe_window(usable, outlook.now)}",
        "Contact": short_time(fields["last_contact"]) or "never",
        "Uplink": relay
        and f"{relay['hub_address']}, last heard {short_time(relay['last_contact']) or 'never'}",
        "Relaying": relay and describe_relaying(relay),
        "Outbox": f"{count(waiting['count'], 'bundle')}, {format_size(waiting['bytes'])}"
        if waiting["count"]
        else "empty",
        "Attested": (fields["attestation"] or {}).get("ok") and fields["attestation"]["state"],
        "Secure": ". ".join(map(capitalised, fields["secure"] or ())),
        "Models": _models(fields["models"]),
        "Training": fields.get("training", {}).get("state"),
        "Budget": "budget" in fields and _budget(fields["budget"]),
        "Clock": f"{short_time(fields['now'])}{', in doubt' * fields['clock']['in_doubt']}",
        "Disk": f"{format_size(fields['disk_free_bytes'])} free",
    }
    for label, text in lines.items():
        if text:
            say(text, f"{label:<10}")
    print(end="\n" * bool(fields["warnings"]))
    for warning in fields["warnings"]:
        say(warning, "! ")
    return None


def _models(held: dict[str, int | None]) -> str:
    named = {"deployed": "deployed", "global": "global", "last_good": "last good"}
    parts = [f"{word} {held[slot]}" for slot, word in named.items() if held[slot] is not None]
    return ", ".join(parts) or "none"


def _budget(budget: dict[str, Any]) -> str:
    if not budget["runs_left"]:
        return "none"
    runs = count(budget["runs_left"], "run")
    lasting = (
        f", at least {format_duration(budget['days_left'] * DAY)}" if budget["days_left"] else ""
    )
    return f"{runs} left{lasting}, on {count(budget['records'], 'record')}"


@app.command()
def plan(
    context: typer.Context,
    days: Annotated[float, typer.Option(min=0.01, max=30, help="How far to look.")] = 2,
    as_json: Json = False,
) -> None:
    """Draw the coming windows, silence and training."""
    with looking(context) as outlook:
        fields = plan_view.plan(outlook, days)
    if as_json:
        return print_json(fields)

    print("UTC    " + "".join(f"{hour:02}".ljust(9) for hour in range(0, 24, 3)).rstrip())
    for day, marks in fields["timeline"].items():
        print(f"{day[5:]}  {marks}".rstrip())
    print(
        "       " + "   ".join(f"{mark} {meaning}" for meaning, mark in plan_view.MARKS.items()),
        end="\n\n",
    )
    if not fields["needs_window"]:
        return say("A hub with no windows is always reachable, except during silence.")
    if fields["training"]:
        say(f"Training {fields['training']['state']}.")
    loaded = [window for window in fields["windows"] if window["bundles"]]
    shown = fields["windows"][: max(len(loaded), 6)]
    if shown:
        print_table(
            ["window", "lasts", "rate", "room", "carries"],
            (
                [
                    short_time(window["start"]),
                    format_duration(window["seconds"]),
                    format_rate(window["rate_bps"]),
                    format_size(window["capacity_bytes"]) + " a day" * (not window["end"]),
                    ", ".join(
                        f"{'' if each['finishes'] else 'part of '}bundle {each['id']}"
                        for each in window["bundles"]
                    )
                    or None,
                ]
                for window in shown
            ),
        )
    more = len(fields["windows"]) - len(shown)
    if more or not shown:
        say(
            f"And {count(more, 'more window')}." if shown else "No window can be used in this time."
        )
    if fields["left_waiting"]:
        say(f"Still waiting after that: bundle {', '.join(map(str, fields['left_waiting']))}.")
    return None


@app.command()
def doctor(context: typer.Context, as_json: Json = False) -> None:
    """Check keys, store, models, records and outbox for damage."""
    home = home_of(context)
    home.paths.require_node()
    findings = list(examine(home))
    healthy = all(finding["ok"] is not False for finding in findings)
    print_json({"ok": healthy, "findings": findings}) if as_json else print_findings(findings)
    raise typer.Exit(0 if healthy else 1)


@app.command()
def log(
    context: typer.Context,
    lines: Annotated[
        int | None,
        typer.Option("--lines", "-n", min=1, max=10**6, help="How many: 20, or all with --json."),
    ] = None,
    as_json: Json = False,
) -> None:
    """What has happened on this node."""
    home = home_of(context)
    log_emcon_changes(home)
    with home.read() as tx:
        entries = tx.latest(schema.audit, lines or (audit.KEPT_ENTRIES if as_json else 20))[::-1]
    if as_json:
        return print_json(
            [{"time": iso(e.at), "event": e.event, "message": e.message} for e in entries]
        )
    return print_table(
        ["time", "event", "message"], ([f"{iso(e.at)[:19]}Z", e.event, e.message] for e in entries)
    )
