"""Commands for removable media."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from edge_agent.cli.shared import changing, group, in_worker, is_relay, say
from edge_agent.wording import count
lazy from edge_agent.node import courier
lazy from edge_agent.roles import role_of

app = group("Carry bundles on removable media, with no radio and no daemon.")

Media = Annotated[Path, typer.Argument(metavar="DIR", help="Where the stick is mounted.")]


@app.command()
def export(context: typer.Context, media: Media) -> None:
    """Write what waits, and receipts for what has arrived."""
    existed = media.exists()
    if is_relay(context):
        in_worker(context, "Summing", "pass_up")
    with changing(context) as home:
        tally = courier.export(home, role_of(home), media)
    if not existed:
        say(f"there was no {media}, so it was made. Is the stick mounted?", "warning: ", sys.stderr)
    if not tally.kinds:
        return say("Nothing waits to be carried.")
    return say(
        f"Wrote {_listed(tally.kinds)}. Unmount the stick; at the other end, `courier import`."
    )


@app.command("import")
def import_bundles(context: typer.Context, media: Media) -> None:
    """Take in the bundles that are addressed to this node."""
    with changing(context) as home:
        role = role_of(home)
        tally = courier.take_in(home, role, media)
    if tally.kinds:
        say(f"Took in {_listed(tally.kinds)}.")
    elif not tally.faults:
        empty = f"Nothing in {media} is for this node. Is it the right stick, and mounted?"
        say("Nothing here is new." if tally.seen_before else empty)
    for fault in tally.faults:
        say(fault, "skipped ", sys.stderr)
    # An import that was cut short may have taken them in, and not have acted on them.
    if tally.seen_before or tally.kinds.keys() & {"update", "model", "report", "offer", "shares"}:
        say(in_worker(context, "Acting on it", "after_courier"))
    if tally.faults:
        say(
            "The sender keeps each bundle until its receipt, so the next export brings it again.",
            file=sys.stderr,
        )
        raise typer.Exit(2)


def _listed(kinds: Counter[str]) -> str:
    nouns = {
        kind: "share release" if kind == "shares" else kind.removesuffix("s") for kind in kinds
    }
    return ", ".join(count(amount, nouns[kind]) for kind, amount in sorted(kinds.items()))
