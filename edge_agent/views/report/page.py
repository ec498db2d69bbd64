"""The report's sections, in the order in which an engineer asks: is it well, and if not, who?"""

from collections import Counter
from importlib.resources import files
from typing import Any

from edge_agent.views.fleet import concern, describe_round
from edge_agent.views.report import agents, charts
from edge_agent.views.report.agents import figure, when
from edge_agent.views.report.history import ALERTS_LISTED, ClassHistory, History
from edge_agent.views.report.markup import Content, document, table, tag
from scheduler.times import format_time
from scheduler.units import format_duration, format_size

_CROWD = 12  # agents, past which a section opens with a chart of them all
_MOST_BUDGET_COLUMNS = 60
_ALERTS_UNFOLDED, _CLASSES_UNFOLDED = 8, 12


def render(history: History) -> str:
    status, made = history.status, format_time(history.now)
    sections = {
        "Alerts": _alerts(status),
        "Model": _model(history),
        "Agents and budgets": _agents(history),
        "Refused updates": agents.refusals(status["agents"]),
        "Contacts and bytes": _contacts(history),
    }
    origin = f"{history.name} · {status['fingerprint']} · {made} · all times are UTC"
    return document(
        f"Fleet report, {made}",
        files(__package__).joinpath("style.css").read_text(encoding="utf-8"),
        tag("header", tag("h1", "Fleet report"), _note(origin), _summary(history)),
        tag(
            "main", (tag("section", tag("h2", k), v) for k, v in sections.items() if v is not None)
        ),
    )


def _summary(history: History) -> Content:
    status = history.status
    fleet = [agent for agent in status["agents"] if not agent["revoked"]]
    set_aside = sum(1 for agent in fleet if concern(agent))
    tiles = {"Newest version": f"{status['version']:,}"}
    tiles |= {f"Held-out {key}": figure(value) for key, value in (status["holdout"] or {}).items()}
    tiles |= {"Agents": f"{len(fleet):,}", "Agents set aside": f"{set_aside:,}"}
    for state in ("counted", "refused"):
        total = sum(agent[f"updates_{state}"] for agent in status["agents"])
        tiles[f"Updates {state}"] = f"{total:,}"
    if status["relay"]:
        tiles["Awaiting an outcome"] = f"{status['relay']['updates_awaiting_outcome']:,}"
    alarming = {"Agents set aside": "bad"} if set_aside else {}
    listed = (
        tag("div", tag("dt", name), tag("dd", value, class_=alarming.get(name)))
        for name, value in tiles.items()
    )
    return tag("dl", listed), tag("p", describe_round(status))


def _alerts(status: dict[str, Any]) -> Content:
    troubled = [(agent["name"], concern(agent)) for agent in status["agents"] if concern(agent)]
    if not troubled and not status["alerts"]:
        return _note("There are none.")
    standing = [[tag("b", name, class_="bad"), why] for name, why in troubled]
    raised = [
        [when(alert["at"]), agents.badge(alert["kind"]), alert["message"]]
        for alert in status["alerts"]
    ]
    headings = [("Time", "time"), ("Kind", "state"), ("Alert", "")]
    return (
        standing
        and table([("Set aside now", "name"), ("Why", "")], standing, "agents", _ALERTS_UNFOLDED),
        raised and table(headings, raised, "alerts", _ALERTS_UNFOLDED),
        _note(f"These are the latest {ALERTS_LISTED}.") if len(raised) == ALERTS_LISTED else None,
    )


def _model(history: History) -> Content:
    points = [(each.number, each.score) for each in history.versions if charts.finite(each.score)]
    if not points and history.status["relay"]:
        return _note("This relay passes versions down. The top hub's report has their scores.")
    if not points and history.held_out is None:
        return _note("This hub has no held-out set (hub init --holdout), so no version is scored.")
    if not points:
        return _note("No version has a score yet.")
    better = "lower" if history.measure == "loss" else "higher"
    records = f", on {history.held_out:,} records" if history.held_out else ""
    label = f"Held-out {history.measure} by version{records}; {better} is better"
    withdrawn = {each.number for each in history.versions if each.withdrawn}
    marks = " Red dots were rolled back." * bool(withdrawn)
    return charts.line(f"{label}.{marks}", points, withdrawn), _classes(history)


def _classes(history: History) -> Content:
    if not history.classes:
        return None
    scores = [score for each in history.classes for score in each.scores if charts.finite(score)]
    shares = history.measure == "accuracy" or not scores
    low, high = (0.0, 1.0) if shares else (min(0, *scores), max(0, *scores))
    sign = -1 if history.measure == "loss" else 1

    def rank(each: ClassHistory) -> tuple[bool, float]:
        newest = each.scores[-1]
        return (False, sign * newest) if charts.finite(newest) else (True, 0.0)

    def row(each: ClassHistory) -> list[Content]:
        newest, known = each.scores[-1], list(filter(charts.finite, each.scores))
        bar = charts.meter((newest - low) / ((high - low) or 1)) if charts.finite(newest) else None
        trend = charts.sparkline(each.scores, low, high)
        start = figure(known[0] if known else None)
        return [each.name, f"{each.records:,}", start, trend, figure(newest), bar]

    first, last = history.class_versions[0], history.class_versions[-1]
    headings = [("Class, weakest first", ""), ("Records", "number"), ("At first", "number")]
    headings += [(f"Versions {first:,} to {last:,}", "trend"), ("Newest", "number"), ("", "bar")]
    rows = list(map(row, sorted(history.classes, key=rank)))
    return table(headings, rows, "classes", _CLASSES_UNFOLDED)


def _agents(history: History) -> Content:
    fleet = history.status["agents"]
    if not fleet:
        return _note("No agent is enrolled.")
    return _budgets(history) if len(fleet) > _CROWD else None, agents.health(history)


def _budgets(history: History) -> Content:
    fleet, most = history.status["agents"], history.runs_per_record
    left = [
        each["runs_left"] for each in fleet if each["runs_left"] is not None and not each["revoked"]
    ]
    width = -(-most // _MOST_BUDGET_COLUMNS)
    counts, places = Counter(min(runs, most) // width for runs in left), most // width + 1
    across = [((n + 0.5) / places, f"{n * width:,}") for n in range(0, places, max(1, places // 6))]
    label = (
        f"Agents by runs left. {left.count(0):,} of the {len(left):,} that have reported have none."
    )
    return charts.columns(label, [counts[n] for n in range(places)], across, "{:,.0f}".format)


def _contacts(history: History) -> Content:
    period, fleet = history.period, history.status["agents"]
    if not fleet:
        return None
    heard: Counter[int] = Counter()
    received: Counter[int] = Counter()
    delivered: Counter[int] = Counter()
    for trace in (history.traces[agent["fingerprint"]] for agent in fleet):
        heard.update(trace.contacts)
        received.update(trace.received)
        delivered.update(trace.delivered)
    each, ticks = f"each {format_duration(period.step)}", charts.time_ticks(period, 8)

    def chart(label: str, counts: Counter[int], spell: Any, kind: str = "") -> Content:
        return charts.columns(label, [counts[n] for n in range(period.steps)], ticks, spell, kind)

    up, down = format_size(received.total()), format_size(delivered.total())
    reach = ", which is as far back as the store keeps every bundle" * period.cut
    return (
        _note(
            f"Since {format_time(period.start)}{reach}. Bytes are those of whole bundles, by link "
            "or courier, and a sent one counts once its receipt has come. Datagram headers, "
            "repair data and unanswered pushes are left out, so the radios carried more."
        ),
        chart(f"Agents in contact, {each}", heard, "{:,.0f}".format)
        if len(fleet) > _CROWD
        else None,
        chart(f"From agents, {each}: {up} in all", received, format_size),
        chart(f"To agents, {each}: {down} in all", delivered, format_size, "down"),
        agents.contacts(history),
    )


def _note(text: str) -> Content:
    return tag("p", text, class_="note")
