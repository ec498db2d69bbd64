"""The commands that show a hub its fleet."""

from typing import Any

import typer

from edge_agent.cli.hub import app
from edge_agent.cli.shared import Json, count, looking, print_json, print_table, say, short_time


@app.command()
def status(context: typer.Context, as_json: Json = False) -> None:
    """The open round, and each agent."""
    from edge_agent.views.fleet import fleet

    with looking(context) as outlook:
        fields = fleet(outlook)
    if as_json:
        return print_json(fields)
    score = "".join(
        f", with held-out {key} {value:.3f}" for key, value in (fields["holdout"] or {}).items()
    )
    current = fields["round"]
    closing = f", until {short_time(current['closes_at'])}" if current["closes_at"] else ""
    say(f"Version {fields['version']} is the newest{score}.")
    say(f"The round holds {count(current['updates'], 'update')} and {current['state']}{closing}.")
    if not fields["agents"]:
        return say("No agent is enrolled. `edge-agent hub enroll` admits them.")
    print()
    print_table(
        ["agent", "last contact", "next window", "model", "counted", "refused", "runs left"],
        map(_row, fields["agents"]),
    )
    for agent in fields["agents"]:
        if note := agent["alert"] or (
            agent["refusals"] and f"last refusal: {agent['refusals'][-1]}"
        ):
            say(f"{agent['name']}: {note}.", "! ")
    return None


def _row(agent: dict[str, Any]) -> list[object]:
    times = agent["last_contact"], agent["next_window"] and agent["next_window"]["start"]
    last, coming = ((short_time(each) or "")[5:] or None for each in times)
    counts = (
        agent["version"],
        agent["updates_counted"],
        agent["updates_refused"],
        agent["runs_left"],
    )
    return [agent["name"], last, "revoked" if agent["revoked"] else coming, *counts]
