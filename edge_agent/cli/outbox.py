"""Commands for the outbox."""

from typing import Annotated

import typer

from edge_agent.cli.shared import (
    Json,
    changing,
    describe_relaying,
    group,
    looking,
    number,
    print_json,
    print_table,
    say,
)
from edge_agent.wording import capitalised
from scheduler.units import format_size
lazy from edge_agent import steering
lazy from edge_agent.node.home import is_secure
lazy from edge_agent.secure import progress
lazy from edge_agent.views import outbox as view
lazy from edge_agent.views.relay import relay
lazy from store.outbox import State

app = group("See and steer what waits to be sent.")

Id = Annotated[int, number("ID")]
_HISTORY_SHOWN = 50


@app.command("list")
def list_bundles(
    context: typer.Context,
    history: Annotated[
        bool, typer.Option("--all", help="Also the latest that have ended.")
    ] = False,
    as_json: Json = False,
) -> None:
    """What waits, in sending order, and why."""
    with looking(context) as outlook:
        rows = view.waiting(outlook) + (view.history(outlook, _HISTORY_SHOWN) if history else [])
        to = ["to"] if outlook.is_hub else []
        relaying = relay(outlook) if outlook.is_relay else None
        under_way = progress.under_way(outlook.tx) if is_secure(outlook.tx) else []
    if as_json:
        return print_json(rows)
    for sentence in under_way:
        say(f"{capitalised(sentence)}.")
    if relaying:
        say(f"{describe_relaying(relaying)}.")
    if not rows:
        return say(
            "The outbox is empty." + " `outbox list --all` shows what has left." * (not history)
        )
    return print_table(
        ["id", "kind", *to, "base", "size", "state", "why"],
        (
            [
                row["id"],
                row["kind"],
                *(row[key] for key in to),
                row["base_version"],
                format_size(row["bytes"]),
                row["state"],
                row["reason"],
            ]
            for row in rows
        ),
    )


@app.command()
def show(context: typer.Context, bundle: Id, as_json: Json = False) -> None:
    """Everything about one bundle, waiting or ended."""
    with looking(context) as outlook:
        fields = view.one(outlook, steering.bundle(outlook.tx, bundle))
    if as_json:
        return print_json(fields)
    for key, value in fields.items():
        if value is not None:
            say(
                f"{value:.3g}" if isinstance(value, float) else str(value),
                f"{key.replace('_', ' '):<14}",
            )
    return None


@app.command()
def hold(context: typer.Context, bundle: Id) -> None:
    """Keep a bundle from leaving, by link or by courier."""
    _steer(context, bundle, State.HELD)
    say(f"Bundle {bundle} is held. `edge-agent outbox release {bundle}` lets it go.")


@app.command()
def release(context: typer.Context, bundle: Id) -> None:
    """Let a held bundle go."""
    _steer(context, bundle, State.WAITING)
    say(f"Bundle {bundle} will go when it can.")


@app.command()
def drop(context: typer.Context, bundle: Id) -> None:
    """Discard a bundle. The privacy budget that an update cost stays spent."""
    begun = _steer(context, bundle, State.DROPPED)
    say(f"Bundle {bundle} is dropped." + " It had begun to leave, so it may still arrive." * begun)


def _steer(context: typer.Context, bundle: int, state: State) -> bool:
    with changing(context) as home:
        row = steering.steer_bundle(home, bundle, state)
    return bool(row.begun or row.reason)
