"""A hub's commands."""

from pathlib import Path
from typing import Annotated

import typer

from edge_agent.cli.shared import (
    Json,
    Label,
    changing,
    group,
    home_of,
    in_worker,
    is_relay,
    looking,
    number,
    print_json,
    print_table,
    say,
)
from edge_agent.errors import Refused
from edge_agent.wording import count
from scheduler.units import parse_rate
lazy from edge_agent.flower import supernode
lazy from edge_agent.hub import enrol
lazy from edge_agent.hub.pushes import request
lazy from edge_agent.readers.settings import read_toml
lazy from edge_agent.settings import normalised, resolve
lazy from edge_agent.views.relay import relay
lazy from transport.identity import PublicIdentity

app = group("Found and run a fleet.")

Name = Annotated[str, typer.Argument(help="An agent's name.")]
Authority = Annotated[
    Path | None, typer.Option(metavar="KEY_FILE", help="Keep the enrolment key outside the home.")
]


@app.command()
def init(
    context: typer.Context,
    recipe: Annotated[Path, typer.Option(metavar="FILE", help="A Python file with build_model().")],
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The fleet's settings.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="0.0.0.0:4720 unless given.")
    ] = None,
    holdout: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Records to judge agents and versions on.")
    ] = None,
    label: Label = None,
    authority: Authority = None,
) -> None:
    """Make a hub, with the recipe's first weights as version 0."""
    settings = normalised(read_toml(config)) if config else {}
    resolve(settings, None, str(config))
    if listen is not None:
        settings.setdefault("link", {})["listen"] = listen.replace("localhost:", "127.0.0.1:")
        resolve(settings, None, "--listen")
    files = {"recipe": recipe, "holdout": holdout, "authority": authority}
    hub = in_worker(context, "Building the model", "found", settings=settings, label=label, **files)
    say(f"Made a hub for a model of {count(hub['parameters'], 'parameter')}.")
    say(f"Its fingerprint is {hub['fingerprint']}.")
    if hub["secure"]:
        say(f"Its rounds are secure. Keep {authority} from whoever runs this hub.")
    if hub["gap"]:
        say(f"Versions will be checked, but {hub['gap']}.", "! ")
    say("Next: `hub enroll` each agent's request, and `run`.")


@app.command()
def enroll(
    context: typer.Context,
    requests: Annotated[
        list[Path], typer.Argument(metavar="REQUEST...", help="Files from `init`.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write NAME.grant.")],
    authority: Authority = None,
    speaks_for: Annotated[
        int | None,
        typer.Option(metavar="AGENTS", min=1, max=10**6, help="The most that a relay counts for."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Admit agents or relays, and write a grant for each."""
    with changing(context) as home:
        granted = enrol.enrol(home, requests, out, authority, speaks_for)
        with home.read() as tx:
            enrolment_key = PublicIdentity.from_bytes(tx.fact("authority"))
    if as_json:
        return print_json(granted)
    rows = [["hub", home.identity.public.fingerprint], ["enrolment key", enrolment_key.fingerprint]]
    print_table(
        ["who", "fingerprint"], rows + [[each["name"], each["fingerprint"]] for each in granted]
    )
    say(f"Wrote {count(len(granted), 'grant')} to {out}.")
    for each in granted:
        if each["speaks_for"]:
            most = count(each["speaks_for"], "agent")
            say(
                f"{each['name']} is a relay, and counts for up to {most}; `--speaks-for` sets that."
            )
    return say("Next, on each agent: edge-agent join NAME.grant --recipe FILE --hub HOST:PORT")


@app.command()
def aggregate(context: typer.Context, as_json: Json = False) -> None:
    """Close the round now, with whatever updates it holds. A relay queues their sum."""
    if is_relay(context):
        return _pass_up(context, as_json)
    version = in_worker(context, "Aggregating", "aggregate")
    if as_json:
        return print_json({"published": version})
    return say(
        "No usable update waits, so nothing was published."
        if version is None
        else f"Published version {version}."
    )


def _pass_up(context: typer.Context, as_json: bool) -> None:
    queued = in_worker(context, "Summing", "pass_up")
    with looking(context) as outlook:
        left = relay(outlook)
    if not queued and left["updates_collected"] and left["why_no_sum"]:
        raise Refused(f"nothing was summed: {left['why_no_sum']}")
    if as_json:
        return print_json({"published": None, "queued": queued})
    return say(
        f"Put {count(len(queued), 'sum')} in the outbox. Only the top hub publishes versions."
        if queued
        else "No usable update waits, so nothing was summed."
    )


@app.command()
def push(
    context: typer.Context,
    name: Name,
    rate: Annotated[
        str | None, typer.Option(metavar="9.6kbit", help="Unless its window's.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(metavar="IP:PORT", help="Unless where last heard.")
    ] = None,
) -> None:
    """Send an agent the newest model now, expecting no answer."""
    with changing(context) as home:
        version = request(home, name, None if rate is None else parse_rate(rate), address)
    if version is None:
        return say(f"{name} already holds the newest version.")
    when = "" if home.paths.ring(peek=True) else " once the daemon runs"
    return say(f"Version {version} goes to {name}{when}.")


@app.command()
def revoke(context: typer.Context, name: Name) -> None:
    """Shut an agent out for good, and set aside its waiting updates."""
    with changing(context) as home:
        set_aside = enrol.revoke(home, name)
    say(f"{name} is revoked, and {count(set_aside, 'waiting update')} set aside.")


@app.command()
def rollback(context: typer.Context, version: Annotated[int, number("VERSION")]) -> None:
    """Publish an earlier version again, under a new number."""
    published = in_worker(context, "Rolling back", "roll_back", version=version)
    say(f"Published version {published}, with the weights of version {version}.")


@app.command(context_settings={"ignore_unknown_options": True})
def flower(
    context: typer.Context,
    superlink: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The federation's SuperLink.")
    ],
    insecure: Annotated[bool, typer.Option("--insecure", help="Without TLS.")] = False,
    more: Annotated[
        list[str] | None, typer.Argument(metavar="[OPTION]...", help="For flower-supernode.")
    ] = None,
) -> None:
    """Take part in a Flower federation as one silo, until SIGTERM or Ctrl-C."""
    supernode.run(
        home_of(context), ["--superlink", superlink, *["--insecure"] * insecure, *(more or [])]
    )
