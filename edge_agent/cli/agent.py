"""An agent's own commands: enrolment, training and budget."""

from pathlib import Path
from typing import Annotated

import typer

from edge_agent.cli.shared import (
    Json,
    changing,
    group,
    home_of,
    in_worker,
    print_findings,
    print_json,
    print_table,
    say,
)
from edge_agent.wording import count
from scheduler.units import format_duration, format_size
lazy from edge_agent.agent import enrol as agent_enrol
lazy from edge_agent.node.home import is_hub, require_agent
lazy from edge_agent.privacy.ledger import statement
lazy from edge_agent.relay import enrol as relay_enrol
lazy from edge_agent.steering import set_paused

app = group("")


@app.command()
def init(
    context: typer.Context,
    name: Annotated[str, typer.Option(help="This platform's name in the fleet.")],
    out: Annotated[Path, typer.Option(metavar="REQUEST", help="The file to take to the hub.")],
    new_keys: Annotated[
        bool, typer.Option("--new-keys", help="Replace revoked keys. The ledger stays.")
    ] = False,
) -> None:
    """Make an agent, its keys and its request to join. On a hub, ask to become a relay."""
    with changing(context) as home:
        as_relay = False
        if home.exists:
            with home.read() as tx:
                as_relay = is_hub(tx)
        ask = relay_enrol.init if as_relay else agent_enrol.init
        ask(home, name, out.absolute(), new_keys=new_keys)
    say(f"{name} has the fingerprint {home.identity.public.fingerprint}.")
    where, more = ("hub above", " --speaks-for AGENTS") if as_relay else ("hub", "")
    say(f"Next, on the {where}: edge-agent hub enroll {out.name} --out DIR{more}")


@app.command()
def join(
    context: typer.Context,
    grant: Annotated[Path, typer.Argument(help="The file from `hub enroll`.")],
    recipe: Annotated[Path, typer.Option(metavar="FILE", help="The fleet's recipe.")],
    hub: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to call the hub.")
    ] = None,
) -> None:
    """Take in a grant, and deploy the fleet's model. A hub becomes a relay."""
    joined = in_worker(context, "Checking the recipe", "join", grant=grant, recipe=recipe, hub=hub)
    relay = joined.get("relay", False)
    say(f"{joined['name']} joined the hub at {joined['hub_address']}{', as a relay' * relay}.")
    say("Compare these with what `hub enroll` printed:")
    say(joined["hub_fingerprint"], "  hub            ")
    say(joined["enrolment_fingerprint"], "  enrolment key  ")
    say(joined["fingerprint"], "  this relay     " if relay else "  this agent     ")
    if joined["top_fingerprint"] != joined["hub_fingerprint"]:
        say("That hub is a relay. Compare this with `hub status --json` on the top hub itself:")
        say(joined["top_fingerprint"], "  top hub        ")
    if smallest := joined["smallest_cohort"]:
        say(f"Rounds are secure: updates leave only masked, among {smallest} or more members.")
    if joined["measurements"]:
        say("Updates leave only for a hub that proves it runs one of these measurements:")
        for measurement in joined["measurements"]:
            say(measurement, "  ")
    if relay:
        say("Next: `window add` for the uplink, `hub enroll` its agents, and then `run`.")
    else:
        say("Next: `data add`, `window add`, `check`, and then `run`.")


@app.command()
def check(context: typer.Context, as_json: Json = False) -> None:
    """Will this recipe, data and link work together? Spends no budget."""
    report = in_worker(context, "Trying the recipe", "check")
    print_json(report) if as_json else print_findings(report["findings"])
    raise typer.Exit(0 if report["ok"] else 1)


@app.command()
def train(context: typer.Context, as_json: Json = False) -> None:
    """Make one training run now, whatever the planner would do."""
    run = in_worker(context, "Training", "train")
    if as_json:
        return print_json(run)
    say(
        f"Trained {count(run['steps'], 'step')} on {count(run['records'], 'record')} in "
        f"{format_duration(run['train_seconds'])}. Update {run['update']} "
        f"({format_size(run['bytes'])}) is in the outbox."
    )
    return say(
        f"ε spent so far is {run['epsilon_spent']:.2f}, with {count(run['runs_left'], 'run')} left."
    )


@app.command()
def pause(context: typer.Context) -> None:
    """Stop planned training. Sending and receiving go on."""
    with changing(context) as home:
        set_paused(home, True)
    say("Planned training is paused. `edge-agent resume` starts it again.")


@app.command()
def resume(context: typer.Context) -> None:
    """Let planned training go on."""
    with changing(context) as home:
        set_paused(home, False)
    say("Planned training is on. `edge-agent plan` shows when.")


@app.command()
def budget(context: typer.Context, as_json: Json = False) -> None:
    """What each block of records has spent of its privacy ceiling."""
    home = home_of(context)
    with home.read() as tx:
        require_agent(tx)
        blocks = statement(tx, home.settings(tx).privacy)
    if as_json:
        return print_json(blocks)
    if not blocks:
        return say("There are no records yet. `edge-agent data add` brings some.")
    return print_table(
        ["block", "records", "tier", "spent", "ceiling", "runs", "left", "state"],
        (
            [
                b["id"],
                f"{b['records']:,}",
                b["tier"],
                f"ε {b['epsilon_spent']:.2f}",
                f"ε {b['epsilon_ceiling']:g}",
                len(b["runs"]),
                b["runs_left"],
                b["state"],
            ]
            for b in blocks
        ),
    )
