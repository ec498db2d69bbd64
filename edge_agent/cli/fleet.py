"""The commands that show a hub its fleet."""

import shutil
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from edge_agent.cli.hub import app
from edge_agent.cli.shared import Json, looking, print_json, print_table, say
from edge_agent.wording import count, short_time
lazy from edge_agent.views.fleet import MEASURES, concern, describe_round, fleet
lazy from edge_agent.views.report import history, page
lazy from store.files import write_atomically

_HEADINGS = "agent", "last contact", "next window", "model", "counted", "refused", "runs left"
_COLUMNS_BESIDE_NAME = 65
_NOTES_SHOWN = 5
_ALERTS_SHOWN = 3


@app.command()
def status(
    context: typer.Context,
    name: Annotated[
        str | None, typer.Argument(help="Only this agent, with its latest updates.")
    ] = None,
    as_json: Json = False,
) -> None:
    """The open round, each agent, and the latest alerts."""
    with looking(context) as outlook:
        fields = fleet(outlook, name)
    if as_json:
        return print_json(fields)
    score = "".join(
        f", with held-out {key} {value:.3f}" for key, value in (fields["holdout"] or {}).items()
    )
    agents = fields["agents"]
    say(f"Version {fields['version']} is the newest{score}.")
    for each in fields["secure_rounds"] or ():
        if not each["moves_at"]:
            say(f"Round {each['number']} {each['state']}.")
    say(describe_round(fields))
    if agents:
        print()
        print_table(_HEADINGS, (row for agent in agents for row in _rows(agent)))
        _print_notes(agents)
    else:
        say("No agent is enrolled. `edge-agent hub enroll` admits them.")
    if name is not None:
        _print_updates(agents[0]["updates"])
    if alerts := fields["alerts"][:_ALERTS_SHOWN]:
        print()
        print_table(["when", "latest alerts"], ([_when(a["at"]), a["message"]] for a in alerts))
    return None


@app.command()
def report(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="Where to write the page.")],
) -> None:
    """Write one web page of the fleet's scores, contacts, bytes, budgets and alerts."""
    with looking(context) as outlook:
        gathered = history.gather(outlook)
    write_atomically(out, page.render(gathered).encode())
    say(f"Wrote {out}. It opens in any browser, with no network.")


def _rows(agent: dict[str, Any]) -> Iterator[list[object]]:
    """On a narrow screen a long name goes on in the rows below. A script gets it whole."""
    window = agent["next_window"]
    coming = "revoked" if agent["revoked"] else window and _when(window["start"])
    counts = (agent[key] for key in ("version", "updates_counted", "updates_refused", "runs_left"))
    cells = [_when(agent["last_contact"]), coming, *counts]
    screen = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    room = max(80, screen) - _COLUMNS_BESIDE_NAME
    for part in textwrap.wrap(agent["name"], room, subsequent_indent=" "):
        yield [part, *cells]
        cells = [""] * len(cells)


def _print_notes(agents: list[dict[str, Any]]) -> None:
    """Every agent that is being set aside, and the reasons of those with the most refusals."""
    for agent in filter(concern, agents):
        say(f"{agent['name']}: {concern(agent)}.", "! ")
    refused = [agent for agent in agents if agent["refusals"] and not concern(agent)]
    refused.sort(key=lambda agent: (agent["revoked"], -agent["updates_refused"]))
    for agent in refused[:_NOTES_SHOWN]:
        say(f"{agent['name']}: last refusal: {agent['refusals'][-1]}.", "! ")
    if rest := refused[_NOTES_SHOWN:]:
        say(f"`hub status NAME` gives the reasons for {count(len(rest), 'more agent')}.", "! ")


def _print_updates(updates: list[dict[str, Any]]) -> None:
    if updates:
        print()
        print_table(
            ["update", *MEASURES, "outcome"],
            (
                [
                    update["sequence"],
                    *(None if update[key] is None else f"{update[key]:.3g}" for key in MEASURES),
                    ": ".join(filter(None, [update["state"], update["reason"]])),
                ]
                for update in updates
            ),
        )


def _when(iso_text: str | None) -> str | None:
    return (short_time(iso_text) or "")[5:] or None
