"""Commands for records."""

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
    number,
    print_json,
    print_table,
    say,
)
from edge_agent.errors import BadInput
from edge_agent.tiers import UNSTATED_TIER, parse_tier
from edge_agent.wording import count, short_time
from scheduler.times import iso
lazy from edge_agent.agent import data
lazy from edge_agent.privacy.ledger import state_of
lazy from store import schema

app = group("Add and remove the records that this platform learns from.")


@app.command()
def add(
    context: typer.Context,
    path: Annotated[Path, typer.Argument(help="An .npz or CSV file, or a folder of images.")],
    tier: Annotated[
        str | None, typer.Option(help="unclassified, secret, or by default top-secret.")
    ] = None,
    label: Label = None,
    as_json: Json = False,
) -> None:
    """Copy records in as a new block, with a privacy budget of its own."""
    try:
        chosen = None if tier is None else parse_tier(tier)
    except ValueError as error:
        raise BadInput(str(error)) from None
    report = in_worker(context, "Reading records", "add_data", path=path, tier=chosen, label=label)
    if as_json:
        return print_json(report)
    for block in report["blocks"]:
        size = count(block["records"], "record")
        returning = block["runs"] or block["tier"] != (chosen or UNSTATED_TIER)
        note = (
            f" They were here before, and keep their tier and {count(block['runs'], 'run')} spent."
            if returning
            else ""
        )
        say(f"Added block {block['id']}: {size}, {block['tier']}.{note}")
    notes = {
        "duplicates": "Skipped {}: already known, and a copy gets no new budget.",
        "tightened": "{} moved up from a looser tier.",
        "retired": "Retired {} for good: they were already trained on under a looser tier.",
    }
    for key, sentence in notes.items():
        if report[key]:
            say(sentence.format(count(report[key], "record")))
    if report["advice"]:
        say(report["advice"], "warning: ")
    for update in report["held_updates"]:
        say(f"Update {update} used them, and is held. Use `outbox drop` or `outbox release`.")
    return None


@app.command("list")
def list_blocks(context: typer.Context, as_json: Json = False) -> None:
    """The blocks whose records are on this platform."""
    home = home_of(context)
    with home.read() as tx:
        privacy = home.settings(tx).privacy
        blocks = [
            {
                "id": block.id,
                "records": block.records,
                "tier": block.tier,
                "state": state_of(block, privacy),
                "added_at": iso(block.added_at),
                "source": block.source,
            }
            for block in tx.all(schema.blocks)
            if block.file
        ]
    if as_json:
        return print_json(blocks)
    if not blocks:
        return say("There are no records. `edge-agent data add` brings some.")
    return print_table(
        ["block", "records", "tier", "state", "added", "from"],
        (
            [
                b["id"],
                f"{b['records']:,}",
                b["tier"],
                b["state"],
                short_time(b["added_at"]),
                b["source"],
            ]
            for b in blocks
        ),
    )


@app.command()
def remove(context: typer.Context, block: Annotated[int, number("BLOCK")]) -> None:
    """Erase a block's records. The ledger remembers what they spent."""
    with changing(context) as home:
        home.paths.require_node()
        erased = data.remove(home, block)
    say(f"Erased {count(erased, 'record')}. Their hashes and charges stay in the ledger.")
