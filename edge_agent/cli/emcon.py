"""EMCON commands. An order takes effect before the database is so much as imported."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from edge_agent.cli.shared import Json, group, number, paths_of, print_json, print_table, say
from edge_agent.errors import BadInput, Failure
from edge_agent.faults import as_failure
from edge_agent.node import emcon
from edge_agent.node.clocks import system_clock
from edge_agent.node.orders import NEWER_ORDERS, OrderBook, Policy
from edge_agent.wording import count
from scheduler.emcon import RESTRICTED, Level, Mode, Order, strictest
from scheduler.spans import union
from scheduler.times import iso, parse_daily, parse_time
from scheduler.units import DAY, parse_duration
from scheduler.windows import Once, Repeating
lazy from edge_agent.node import hooks
lazy from edge_agent.node.home import Home
lazy from edge_agent.readers.levels import Meaning, level_from, read_levels
lazy from edge_agent.settings import validated
lazy from store.errors import StoreError
lazy from transport.backlog import unsent_bytes

app = group("Order radio silence, or limit transmission.")

_AUDIT_PATIENCE = 0.2
_DRAIN_PATIENCE, _DRAIN_POLL = 60.0, 0.05


def book_of(context: typer.Context) -> OrderBook:
    paths = paths_of(context)
    paths.require_node()
    return OrderBook(paths.emcon, system_clock)


@contextmanager
def ordering(context: typer.Context) -> Iterator[OrderBook]:
    """Whatever then holds is carried out, since a change that fails may leave silence."""
    book = book_of(context)
    try:
        yield book
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        _carry_out(Home(paths_of(context).folder, patience=_AUDIT_PATIENCE))


@app.command("set")
def set_level(
    context: typer.Context,
    level: Annotated[
        str, typer.Argument(help="open, restricted, silent, or a name from `emcon policy`.")
    ],
    duration: Annotated[
        str | None, typer.Option("--for", metavar="6h", help="For this long.")
    ] = None,
    start: Annotated[str | None, typer.Option("--from", metavar="TIME", help="Start then.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="End then.")] = None,
    every: Annotated[str | None, typer.Option(metavar="12h", help="Repeat this often.")] = None,
    daily: Annotated[
        str | None, typer.Option(metavar="22:00-04:00", help="Each day, in UTC.")
    ] = None,
    size: Annotated[
        str | None,
        typer.Option("--bytes", metavar="50kB", help="If restricted: the most in an hour."),
    ] = None,
    airtime: Annotated[
        str | None, typer.Option(metavar="60s", help="If restricted: time on air in an hour.")
    ] = None,
    kinds: Annotated[
        str | None,
        typer.Option(metavar="update,report", help="If restricted: the bundles allowed."),
    ] = None,
) -> None:
    """Set the standing level, or give a timed order. The strictest in force wins."""
    before = book_of(context).read()
    chosen = before.level_named(level)
    caps = {"bytes_per_hour": size, "airtime_per_hour": airtime, "kinds": kinds}
    if given := {name: value for name, value in caps.items() if value is not None}:
        chosen = _with_caps(chosen, given)
    when = _when(system_clock().wall, duration, start, until, every, daily)
    with ordering(context) as book:
        if when is None:
            policy = emcon.set_standing(book, chosen)
        else:
            policy = emcon.add_order(book, chosen, when)
            order = policy.orders.timed[-1] if policy.orders.timed else None
            say(
                f"Order {order.id}: {emcon.describe_order(order)}."
                if order
                else "The order is over already."
            )
        if not (before.readable or before.is_newer):
            say("The earlier orders were unreadable and are gone. Give again any that still apply.")
        say_level(policy, wanted=chosen if when is None else None)


@app.command()
def cancel(context: typer.Context, order: Annotated[int, number("ID")]) -> None:
    """Withdraw a timed order."""
    with ordering(context) as book:
        policy = emcon.cancel(book, order)
        say(f"Order {order} is cancelled.")
        say_level(policy)


@app.command()
def policy(context: typer.Context, file: Path) -> None:
    """Install a unit's own level names, from a TOML file."""
    levels = read_levels(file)
    with ordering(context) as book:
        changed = emcon.name_levels(book, levels)
        for level in levels:
            say(emcon.describe_level(level), "  ")
        say_level(changed)


@app.command()
def show(context: typer.Context, as_json: Json = False) -> None:
    """The level in force, and every order."""
    current = book_of(context).read()
    orders = current.orders
    if as_json:
        listed = [
            {
                "id": order.id,
                **_fields(order.level),
                "in_force": order in orders.in_force,
                "when": emcon.describe_order(order),
            }
            | dict(zip(("start", "end"), map(iso, _next_span(current, order)), strict=False))
            for order in orders.timed
        ]
        fields = _fields(orders.level) | {"standing": orders.standing.name, "orders": listed}
        fields["levels"] = list(map(_fields, current.levels))
        return print_json(
            fields | {"clock_in_doubt": orders.clock_shuts_gate, "readable": current.readable}
        )
    say_level(current)
    if orders.timed:
        say(f"The standing level is {emcon.describe_level(orders.standing)}.")
        rows = (
            [o.id, "in force" if o in orders.in_force else "waiting", emcon.describe_order(o)]
            for o in orders.timed
        )
        print_table(["id", "state", "order"], rows)
    if current.levels:
        say(f"This unit's levels: {', '.join(map(emcon.describe_level, current.levels))}.")
    return None


def _carry_out(home: Home) -> None:
    """The order already holds. Nothing here may make it seem to have failed."""
    is_running = home.paths.ring()
    for step in (hooks.announce_emcon, hooks.log_emcon_changes):
        try:
            fault = step(home)
        except (Failure, OSError) as error:
            fault = str(as_failure(error))
        if fault:
            say(fault, "warning: ", sys.stderr)
    if is_running and home.orders.read().orders.level.mode == Mode.SILENT:
        _wait_until_drained(home)


def _wait_until_drained(home: Home) -> None:
    """Datagrams cannot be called back from the kernel, so silence begins when the last has left."""
    daemon_user, port = home.paths.doorbell.stat().st_uid, None
    with suppress(Failure, StoreError, OSError), home.read() as tx:
        port = tx.fact("port")
    deadline = time.monotonic() + _DRAIN_PATIENCE
    while unsent_bytes(daemon_user, port):
        if time.monotonic() > deadline:
            backlog = (
                "the kernel still holds earlier packets, and may send them; turn the radio off"
            )
            return say(backlog, "warning: ", sys.stderr)
        time.sleep(_DRAIN_POLL)
    return None


def say_level(current: Policy, wanted: Level | None = None) -> None:
    orders = current.orders
    level = emcon.describe_in_force(orders)
    if current.is_newer:
        say(f"Nothing will be sent, since {NEWER_ORDERS}.")
    elif not current.readable:
        say("EMCON is silent, because the orders cannot be read. `emcon set` starts them afresh.")
    elif orders.clock_shuts_gate:
        say("EMCON is silent, because the clock is in doubt. Check it, then run `clock confirm`.")
    elif wanted and orders.level != wanted and orders.in_force:
        ids = " and ".join(str(order.id) for order in orders.in_force)
        say(f"EMCON is still {level}, by order {ids}; after that, {emcon.describe_level(wanted)}.")
        say("`emcon cancel ID` withdraws an order.")
    elif orders.standing.mode == Mode.SILENT:
        say(f"EMCON is {level}. Nothing will be sent until `emcon set` lifts it.")
    else:
        say(f"EMCON is {level}.")
    if wanted and (coming := len(orders.timed) - len(orders.in_force)):
        say(f"Still to come: {count(coming, 'timed order')}. See `emcon show`.")


def _when(
    now: float,
    duration: str | None,
    start: str | None,
    until: str | None,
    every: str | None,
    daily: str | None,
) -> Once | Repeating | float | None:
    if daily is not None:
        if any(option is not None for option in (duration, start, until, every)):
            raise BadInput("--daily stands alone, without --for, --from, --until or --every")
        return Repeating(*parse_daily(daily), DAY)
    if duration is not None and until is not None:
        raise BadInput("give --for or --until, not both")
    if duration is None and until is None:
        if start is not None or every is not None:
            raise BadInput("a timed order needs an end: add --until or --for")
        return None
    opens = now if start is None else parse_time(start, now)
    span = Once(
        opens,
        opens + parse_duration(duration) if duration is not None else parse_time(until or "", now),
    )
    if every is not None:
        return Repeating(span.start, span.end - span.start, parse_duration(every))
    return span.end - span.start if duration is not None and start is None else span


def _with_caps(level: Level, caps: dict[str, str]) -> Level:
    meaning = validated(Meaning, {"means": level.mode, **caps}, "the order")
    asked = level_from(level.name, meaning, "the order")
    if level == RESTRICTED:
        return asked
    return strictest([level, asked])


def _next_span(current: Policy, order: Order) -> tuple[float, ...]:
    orders, end = current.orders, math.inf
    if isinstance(order.when, Repeating):
        end = max(orders.anchor.wall, order.when.first_start) + order.when.period
    spans = union(orders.spans(order, end))
    return tuple(edge for edge in spans[0] if math.isfinite(edge)) if spans else ()


def _fields(level: Level) -> dict[str, object]:
    return {
        "level": level.name,
        "mode": level.mode,
        "bytes_per_hour": level.bytes_per_hour,
        "seconds_per_hour": level.seconds_per_hour,
        "kinds": level.kinds,
    }
