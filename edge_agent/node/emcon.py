"""The operator's EMCON orders, as changes to the policy."""

import math
from dataclasses import replace

from edge_agent.errors import BadInput
from edge_agent.node.orders import OrderBook, Policy
from scheduler.clock import EARLIEST_PLAUSIBLE
from scheduler.emcon import Level, Mode, Order, Orders
from scheduler.spans import union
from scheduler.times import format_time, iso
from scheduler.units import DAY, MINUTE, format_duration, format_size
from scheduler.windows import Once, Repeating


def set_standing(book: OrderBook, level: Level) -> Policy:
    def edit(policy: Policy) -> Policy:
        changed = replace(policy, orders=replace(policy.orders, standing=level))
        return changed.noting(f"set to {describe_level(level)}")

    return book.change(edit, must_save=level.mode != Mode.SILENT)


def add_order(book: OrderBook, level: Level, when: Once | Repeating | float) -> Policy:
    """`when` is a place in the calendar, or a number of seconds from now."""
    if level.mode == Mode.OPEN:
        raise BadInput(
            "a timed `open` would change nothing, because the strictest order wins; "
            "order the silence around it instead"
        )

    if isinstance(when, Repeating) and when.period < MINUTE:
        raise BadInput("an order repeats at most once a minute")

    def edit(policy: Policy) -> Policy:
        if isinstance(when, Once | Repeating):
            order = Order(policy.next_id, level, when).lingering(policy.orders.anchor.wall)
        else:
            order = Order(policy.next_id, level, None, when)
        orders = policy.orders
        orders = replace(orders, timed=(*orders.timed, order)).at(orders.anchor)
        if not orders.timed or orders.timed[-1].id != order.id:
            now = format_time(orders.anchor.wall)
            raise BadInput(f"that order would be over already; it is now {now}")
        changed = replace(policy, orders=orders, next_id=order.id + 1)
        return changed.noting(f"order {order.id}: {describe_order(order)}")

    return book.change(edit)


def cancel(book: OrderBook, order_id: int) -> Policy:
    def edit(policy: Policy) -> Policy:
        kept = tuple(order for order in policy.orders.timed if order.id != order_id)
        if kept == policy.orders.timed:
            raise BadInput(f"there is no order {order_id}; `edge-agent emcon show` lists them")
        changed = replace(policy, orders=replace(policy.orders, timed=kept))
        return changed.noting(f"order {order_id} cancelled")

    return book.change(edit)


def confirm_clock(book: OrderBook) -> Policy:
    return book.change(
        lambda policy: replace(policy, orders=policy.orders.confirmed()).noting("clock confirmed")
    )


def name_levels(book: OrderBook, levels: tuple[Level, ...]) -> Policy:
    """Orders already given keep the meaning that they had."""
    names = ", ".join(level.name for level in levels)
    return book.change(lambda policy: replace(policy, levels=levels).noting(f"levels: {names}"))


def clock_doubt(orders: Orders) -> str | None:
    now, jump = orders.anchor.wall, orders.jump
    if now < EARLIEST_PLAUSIBLE:
        return f"it says {iso(now)[:10]}"
    if jump and (jump.shuts_gate or now - jump.seen_at < DAY):
        return f"it {jump}"
    return None


def describe_level(level: Level) -> str:
    notes = [] if level.name == level.mode else [str(level.mode)]
    if level.bytes_per_hour is not None:
        notes.append(f"{format_size(level.bytes_per_hour)} an hour")
    if level.seconds_per_hour is not None:
        notes.append(f"{format_duration(level.seconds_per_hour)} on air an hour")
    if level.kinds is not None:
        notes.append(f"only {', '.join(level.kinds)}" if level.kinds else "no bundles")
    return f"{level.name} ({'; '.join(notes)})" if notes else level.name


def describe_in_force(orders: Orders) -> str:
    """The level, and when it ends if it is a timed silence."""
    silences = union(orders.silences(orders.anchor.wall + 30 * DAY))
    ends = silences[0][1] if orders.level.mode == Mode.SILENT and silences else math.inf
    return describe_level(orders.level) + (
        f" until {format_time(ends)}" if math.isfinite(ends) else ""
    )


def describe_order(order: Order) -> str:
    when = order.when.describe() if order.when else f"for {format_duration(order.countdown)}"
    return f"{describe_level(order.level)}, {when}"
