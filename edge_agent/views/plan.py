"""The next day or two: windows, silence and training, and which bundle fits which window."""

import math
from typing import Any

from edge_agent.agent import planner
from edge_agent.node import windows
from edge_agent.views.outlook import Outlook, foreseen, window_fields
from scheduler.spans import Span, union
from scheduler.times import iso
from scheduler.units import DAY
from scheduler.windows import timeline
from store import outbox
from transport.link import airtime_bytes

COLUMNS_A_DAY = 72
MARKS = {"no link": ".", "window": "#", "silence": "x", "lost window": "X", "training": "T"}


def plan(outlook: Outlook, days: float) -> dict[str, Any]:
    now, end, level = outlook.now, outlook.now + days * DAY, outlook.orders.level
    queue = [
        {"id": row.id, "left": 1.0, "bytes": row.bytes}
        for row in outbox.pending(outlook.tx)
        if row.state == outbox.State.WAITING
        and (level.kinds is None or level.allows(row.kind))
        and (outlook.is_upward(row.peer_id) or not outlook.is_relay)
    ]
    listed = []
    for window in outlook.usable(days):
        room = capacity = windows.capacity(window, outlook.orders)
        carried = []
        while queue and room > 0:
            cost = airtime_bytes(int(queue[0]["bytes"]), window.radio.rate_bps)
            share = min(queue[0]["left"], room / cost)
            room, queue[0]["left"] = room - share * cost, queue[0]["left"] - share
            carried.append({"id": queue[0]["id"], "finishes": queue[0]["left"] <= 0})
            if queue[0]["left"] > 0:
                break
            queue.pop(0)
        listed.append(
            window_fields(window)
            | {
                "seconds": window.end - window.start,
                "capacity_bytes": int(capacity),
                "bundles": carried,
            }
        )
    silences = [(max(a, now), min(b, end)) for a, b in union(outlook.orders.silences(end))]
    fields: dict[str, Any] = {
        "from": iso(now),
        "to": iso(end),
        "windows": listed,
        "silences": [{"start": iso(start), "end": iso(stop)} for start, stop in silences],
        "needs_window": outlook.needs_window,
        "left_waiting": [bundle["id"] for bundle in queue if outlook.needs_window],
        "training": None,
    }
    run: list[Span] = []
    if not outlook.is_hub:
        planned = planner.plan(outlook.home, outlook.tx, outlook.orders)
        seconds = planner.run_seconds(outlook.tx, outlook.home.settings(outlook.tx).training.steps)
        start = foreseen(planned.start)
        fields["training"] = {"state": planned.reason, "start": start, "seconds": seconds}
        run = [(planned.start, planned.start + (seconds or 1.0))] if start else []
    return fields | {"timeline": _drawn(outlook, end, silences, run)}


def _drawn(outlook: Outlook, end: float, silences: list[Span], run: list[Span]) -> dict[str, str]:
    """One line for each UTC day."""
    first, width = outlook.now // DAY * DAY, DAY / COLUMNS_A_DAY
    cells = [" "] * (math.ceil((end - first) / DAY) * COLUMNS_A_DAY)

    def paint(mark: str, spans: list[Span]) -> None:
        for start, stop in spans:
            for cell in range(
                int((start - first) / width), math.ceil((min(stop, end) - first) / width)
            ):
                cells[cell] = mark

    paint(MARKS["no link" if outlook.needs_window else "window"], [(outlook.now, end)])
    paint(MARKS["silence"], silences)
    every = timeline(outlook.sources, outlook.now, end)
    paint(MARKS["lost window"], [(window.start, window.end) for window in every])
    usable = outlook.usable((end - outlook.now) / DAY)
    paint(MARKS["window"], [(window.start, window.end) for window in usable])
    paint(MARKS["training"], [(start, stop) for start, stop in run if start < end])
    return {
        iso(first + start * width)[:10]: "".join(cells[start : start + COLUMNS_A_DAY])
        for start in range(0, len(cells), COLUMNS_A_DAY)
    }
