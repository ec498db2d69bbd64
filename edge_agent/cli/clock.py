"""How far the clock can be trusted."""

import typer

from edge_agent.cli.emcon import book_of, ordering, say_level
from edge_agent.cli.shared import Json, group, print_json, say
from edge_agent.errors import Refused
from edge_agent.node import emcon
from scheduler.clock import EARLIEST_PLAUSIBLE
from scheduler.times import format_time, iso

app = group("See or confirm the clock.")


@app.command()
def show(context: typer.Context, as_json: Json = False) -> None:
    """The time, and any reason to doubt it."""
    orders = book_of(context).read().orders
    doubt = emcon.clock_doubt(orders)
    if as_json:
        return print_json({"now": iso(orders.anchor.wall), "in_doubt": bool(doubt), "doubt": doubt})
    verdict = f"It is in doubt: {doubt}." if doubt else "No jump has been seen."
    return say(f"The clock says {format_time(orders.anchor.wall)}. {verdict}")


@app.command()
def confirm(context: typer.Context) -> None:
    """Vouch that the clock is right, so that timed orders follow it again."""
    now = book_of(context).read().orders.anchor.wall
    if now < EARLIEST_PLAUSIBLE:
        raise Refused(f"the clock says {format_time(now)}, which cannot be right; set it first")
    with ordering(context) as book:
        changed = emcon.confirm_clock(book)
        say(f"The clock is confirmed at {format_time(now)}.")
        say_level(changed)
