"""The report's tables that have a row for each agent."""

from collections.abc import Sequence
from typing import Any

from edge_agent.views.fleet import MEASURES, concern
from edge_agent.views.report import charts
from edge_agent.views.report.history import UPDATES_DRAWN, History
from edge_agent.views.report.markup import Content, table, tag
from scheduler.times import iso
from scheduler.units import format_size

Agent = dict[str, Any]

_NOTHING = "–"
_SIGNED = ("cosine", "effect")
_LOW_BUDGET = 0.15
_TONES = {
    "distrusted": "bad",
    "forked": "bad",
    "withheld": "bad",
    "changed": "warn",
    "doubted": "warn",
}
_DOUBTED = 0.5  # of the suspicion at which an agent is distrusted


def health(history: History) -> Content:
    def row(agent: Agent) -> list[Content]:
        measures, left = history.traces[agent["fingerprint"]].measures, agent["runs_left"]
        share = (left or 0) / history.runs_per_record
        bar = None if left is None else charts.meter(share, "warn" * (share < _LOW_BUDGET))
        return [
            _name(agent),
            *(_whole(agent[key]) for key in ("version", "updates_counted", "updates_refused")),
            (bar, _whole(left)),
            figure(agent["epsilon_spent"]),
            *(_measure(key, measures[key]) for key in MEASURES),
        ]

    headings = [("Agent", ""), *((text, "number") for text in ("Model", "Counted", "Refused"))]
    headings += [("Runs left", "budget"), ("ε spent", "number")]
    headings += [(key.capitalize(), "measure") for key in MEASURES]
    legend = (
        f"Lines show an agent's last {UPDATES_DRAWN} updates, each on its own scale with a rule at "
        "zero, and the newest value. Cosine is with the others in its round. Effect is on the "
        "held-out set, and helps when positive. Budgets are as each agent last reported them."
    )
    fleet = sorted(history.status["agents"], key=_urgency)
    return table(headings, list(map(row, fleet)), "agents"), tag("p", legend, class_="note")


def refusals(fleet: Sequence[Agent]) -> Content:
    rows = [
        [
            _name(agent),
            _whole(agent["updates_refused"]),
            [tag("div", reason) for reason in reversed(agent["refusals"])],
        ]
        for agent in sorted(fleet, key=lambda agent: -agent["updates_refused"])
        if agent["refusals"]
    ]
    headings = [("Agent", "name"), ("Refused", "number"), ("Latest reasons", "reasons")]
    return table(headings, rows, "agents", 10) if rows else None


def contacts(history: History) -> Content:
    ticks = charts.time_ticks(history.period, 6)

    def row(agent: Agent) -> list[Content]:
        trace, window = history.traces[agent["fingerprint"]], agent["next_window"]
        coming = None if agent["revoked"] or not window else window["start"]
        return [
            _name(agent),
            charts.strip(trace.contacts, history.period, ticks),
            when(agent["last_contact"]),
            "open" if coming == iso(history.now) else when(coming),
            format_size(trace.received.total()),
            format_size(trace.delivered.total()),
        ]

    headings: list[tuple[Content, str]] = [
        ("Agent, longest unheard first", "name"),
        (charts.axis(ticks), "timeline"),
        ("Last contact", "time"),
        ("Next window", "time"),
        ("From it", "number"),
        ("To it", "number"),
    ]
    fleet = sorted(history.status["agents"], key=lambda a: (a["revoked"], a["last_contact"] or ""))
    return table(headings, list(map(row, fleet)), "agents")


def badge(word: str) -> Content:
    return tag("span", word, class_=f"badge {_TONES.get(word, '')}")


def figure(value: float | None) -> str:
    if value is None:
        return _NOTHING
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:#.3g}".rstrip(".")


def when(iso_text: str | None) -> str:
    return f"{iso_text[:10]} {iso_text[11:16]}" if iso_text else _NOTHING


def _name(agent: Agent) -> Content:
    standing = {
        "revoked": agent["revoked"],
        "forked": agent["alert"],
        "distrusted": agent["distrusted_since"],
        "doubted": agent["suspicion"] >= _DOUBTED,
        "relay": agent["speaks_for"],
    }
    word = next((word for word, holds in standing.items() if holds), None)
    return tag("span", agent["name"], title=agent["fingerprint"]), word and (" ", badge(word))


def _urgency(agent: Agent) -> tuple[bool, bool, bool]:
    return agent["revoked"], not concern(agent), agent["suspicion"] < _DOUBTED


def _whole(number: int | None) -> str:
    return _NOTHING if number is None else f"{number:,}"


def _measure(key: str, values: Sequence[float | None]) -> Content:
    known = list(filter(charts.finite, values))
    if not known:
        return _NOTHING
    reach = max(map(abs, known)) or 1.0
    line = charts.sparkline(values, -reach if key in _SIGNED else 0, reach)
    return line, tag("small", figure(known[-1]))
