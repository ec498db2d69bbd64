"""Commands for models."""

from enum import StrEnum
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
    print_json,
    print_table,
    say,
)
from edge_agent.wording import count
from scheduler.times import iso
lazy from edge_agent.agent.deployment import roll_back
lazy from edge_agent.node import versions
lazy from edge_agent.node.home import require_fleet
lazy from store import models, schema
lazy from store.files import SHARED, write_atomically

app = group("See, export, deploy and roll back models.")


class Which(StrEnum):
    DEPLOYED = "deployed"
    GLOBAL = "global"


Slot = Annotated[Which, typer.Option(case_sensitive=False, help="The one in use, or the newest.")]


@app.command("list")
def list_models(context: typer.Context, as_json: Json = False) -> None:
    """The versions that this node holds."""
    with home_of(context).read() as tx:
        slots, measure = models.numbers(tx), tx.fact("measure")
        kept = [version for version in tx.all(schema.versions) if version.weights_id]
    listed = [
        {
            "version": version.number,
            "slots": [slot for slot, number in sorted(slots.items()) if number == version.number],
            "hash": version.digest.hex(),
            "created_at": iso(version.created_at),
            "passed_trial": version.passed_trial,
            "note": version.note
            + ("" if version.score is None else f"; {measure} {version.score:.3f}"),
        }
        for version in kept
    ]
    if as_json:
        return print_json(listed)
    if not listed:
        return say("There is no model until this agent joins a fleet.")
    return print_table(
        ["version", "as", "note"],
        (
            [
                each["version"],
                " ".join(each["slots"]) or None,
                "FAILED: " * (each["passed_trial"] is False) + each["note"] or None,
            ]
            for each in listed
        ),
    )


@app.command()
def export(context: typer.Context, file: Path, slot: Slot = Which.DEPLOYED) -> None:
    """Write a model as a safetensors file."""
    with home_of(context).read() as tx:
        require_fleet(tx)
        version = models.held_in(tx, slot)
        data = versions.export(tx, version)
    write_atomically(file, data, mode=SHARED)
    say(f"Wrote version {version.number} to {file}.")


@app.command()
def deploy(
    context: typer.Context,
    force: Annotated[bool, typer.Option("--force", help="Even if it scores badly here.")] = False,
) -> None:
    """Try the newest model here and deploy it. This lifts a rollback."""
    say(f"Version {in_worker(context, 'Trying the model', 'deploy', force=force)} is deployed.")


@app.command()
def rollback(context: typer.Context) -> None:
    """Go back to the last good model, and stay there."""
    with changing(context) as home:
        number = roll_back(home)
    say(f"Version {number} is deployed again, and stays until you run `edge-agent model deploy`.")


@app.command()
def evaluate(
    context: typer.Context,
    data: Annotated[
        Path, typer.Argument(help="Labelled records, in any form that `data add` reads.")
    ],
    slot: Slot = Which.DEPLOYED,
    label: Label = None,
    as_json: Json = False,
) -> None:
    """Score a model on labelled records. The result stays on this node."""
    found = in_worker(context, "Evaluating", "evaluate", path=data, slot=slot, label=label)
    if as_json:
        return print_json(found)
    figures = ", ".join(
        f"{key} {found[key]:.4g}" for key in ("accuracy", "metric", "loss") if key in found
    )
    return say(f"Version {found['version']} on {count(found['records'], 'record')}: {figures}.")
