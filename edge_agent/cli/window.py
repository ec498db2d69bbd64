"""Commands for windows."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from edge_agent.cli.shared import (
    Json,
    changing,
    group,
    looking,
    number,
    print_json,
    print_table,
    say,
)
from edge_agent.errors import BadInput
from edge_agent.wording import count
from scheduler.passes import Passes, parse_site
from scheduler.times import format_time, parse_daily, parse_time
from scheduler.units import (
    DAY,
    format_duration,
    format_rate,
    format_size,
    parse_duration,
    parse_rate,
    parse_size,
)
from scheduler.windows import Always, Once, Radio, Repeating, Rule, timeline
lazy from edge_agent.node import windows
lazy from edge_agent.readers.elements import read_satellites
lazy from edge_agent.readers.window_files import read_windows
lazy from edge_agent.views.outlook import describe_window, window_fields
lazy from store import schema

app = group("Say when the link is open.")

Rate = Annotated[str, typer.Option(metavar="9.6kbit", help="The link's rate.")]
RoundTrip = Annotated[str | None, typer.Option(metavar="700ms", help="The link's round trip.")]
Datagram = Annotated[str | None, typer.Option(metavar="BYTES", help="The largest datagram.")]
Allowance = Annotated[str | None, typer.Option(metavar="50kB", help="The most bytes in a window.")]
Hub = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The hub, by this radio.")]

_DAYS_LISTED = 7
_LONGEST_LISTING = 400 * DAY
_ROWS_SHOWN = 12
_SHORTEST_PERIOD = 5.0


@app.command()
def add(
    context: typer.Context,
    rate: Rate,
    daily: Annotated[
        str | None, typer.Option(metavar="02:00-02:20", help="Each day, in UTC.")
    ] = None,
    start: Annotated[str | None, typer.Option(metavar="TIME", help="Opens then.")] = None,
    end: Annotated[str | None, typer.Option(metavar="TIME", help="Closes then.")] = None,
    every: Annotated[str | None, typer.Option(metavar="12h", help="Repeat this often.")] = None,
    always: Annotated[bool, typer.Option("--always", help="Never closes.")] = False,
    round_trip: RoundTrip = None,
    datagram: Datagram = None,
    allowance: Allowance = None,
    hub: Hub = None,
) -> None:
    """Add a daily, single, repeating or permanent window."""
    now = time.time()
    rule: Rule
    if [daily is not None, (start, end, every) != (None, None, None), always].count(True) != 1:
        raise BadInput("give one of --daily, --always, or --start with --end")
    if always:
        rule = Always()
    elif daily is not None:
        rule = Repeating(*parse_daily(daily), DAY)
    elif start is None or end is None:
        raise BadInput("give both --start and --end")
    else:
        rule = Once(parse_time(start, now), parse_time(end, now))
        if every is not None:
            rule = Repeating(rule.start, rule.end - rule.start, parse_duration(every))
            if rule.period < _SHORTEST_PERIOD:
                raise BadInput(
                    f"windows repeat at most every {_SHORTEST_PERIOD:.0f}s; try --always"
                )
    _store(context, [(rule, Radio(**_radio(rate, round_trip, datagram, allowance, hub)))])


@app.command()
def satellite(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="Orbital elements, as TLE or OMM.")],
    site: Annotated[str, typer.Option(metavar="LAT,LON[,METRES]", help="Where this platform is.")],
    rate: Rate,
    sat: Annotated[
        str | None, typer.Option(metavar="NAME_OR_NUMBER", help="Only this one.")
    ] = None,
    mask: Annotated[
        float, typer.Option(metavar="DEGREES", help="The lowest usable elevation.")
    ] = 10,
    round_trip: RoundTrip = None,
    datagram: Datagram = None,
    allowance: Allowance = None,
    hub: Hub = None,
) -> None:
    """Predict windows from satellite passes."""
    rule = Passes(read_satellites(file, sat), parse_site(site), mask)
    _store(context, [(rule, Radio(**_radio(rate, round_trip, datagram, allowance, hub)))])
    if warning := rule.warning(time.time()):
        say(f"{warning}.", "warning: ")


@app.command(context_settings={"ignore_unknown_options": True})
def site(
    context: typer.Context, place: Annotated[str, typer.Argument(metavar="LAT,LON[,METRES]")]
) -> None:
    """Move the platform. Every satellite window follows."""
    moved_to = parse_site(place)
    with changing(context) as home, home.write() as tx:
        moved = windows.move(tx, moved_to)
        if not moved:
            raise BadInput("there is no satellite window to move; add one with `window satellite`")
        home.log(tx, "window", "the site moved")
    say(f"Moved {count(moved, 'satellite window')}.")
    _say_next(context)


@app.command("import")
def import_file(
    context: typer.Context,
    file: Annotated[
        Path, typer.Argument(help="iCalendar, CSV, an STK report or a Gpredict table.")
    ],
    rate: Annotated[
        str | None, typer.Option(metavar="9.6kbit", help="Where the file has none.")
    ] = None,
    round_trip: RoundTrip = None,
    datagram: Datagram = None,
    allowance: Allowance = None,
    hub: Hub = None,
) -> None:
    """Add the windows in a file. Importing twice adds nothing."""
    defaults, wanted = _radio(rate, round_trip, datagram, allowance, hub), []
    for window in read_windows(file, time.time()):
        own = {name: getattr(window, name) for name in defaults}
        fields = {name: defaults[name] if value is None else value for name, value in own.items()}
        if fields["rate_bps"] is None:
            raise BadInput(f"{file} gives no rate for {window.rule.describe()}; add --rate")
        wanted.append((window.rule, Radio(**fields)))
    _store(context, wanted)


@app.command("list")
def list_windows(
    context: typer.Context,
    start: Annotated[str, typer.Option("--from", metavar="TIME")] = "now",
    end: Annotated[
        str | None, typer.Option("--to", metavar="TIME", help="A week on, unless given.")
    ] = None,
    as_json: Json = False,
) -> None:
    """The windows in a range, and the rules that they come from."""
    with looking(context) as outlook:
        sources, first = outlook.sources, parse_time(start, outlook.now)
    # By default, far enough to show every window that was added by its date.
    dated = (
        rule.end
        for _, rule, _ in sources
        if isinstance(rule, Once) and rule.end < first + _LONGEST_LISTING
    )
    last = (
        max([first + _DAYS_LISTED * DAY, *dated]) if end is None else parse_time(end, outlook.now)
    )
    if not 0 < last - first <= _LONGEST_LISTING:
        raise BadInput(
            f"--to must come after --from, by at most {format_duration(_LONGEST_LISTING)}"
        )
    found = timeline(sources, first, last)
    if as_json:
        return print_json(list(map(window_fields, found)))
    if not sources:
        return say("There are no windows. `edge-agent window add --help` shows how to add one.")
    rules = [
        source for source in sources if not isinstance(source[1], Once) or source[1].end > first
    ]
    print_table(
        ["id", "radio", "rule"],
        ([n, _describe(radio), rule.describe()] for n, rule, radio in rules[: 4 * _ROWS_SHOWN]),
    )
    print()
    shown = found if end else found[:_ROWS_SHOWN]
    rows = (
        [
            format_time(w.start),
            format_duration(w.end - w.start),
            format_rate(w.radio.rate_bps),
            w.source,
        ]
        for w in shown
    )
    if found:
        print_table(["opens", "lasts", "rate", "id"], rows)
    if len(found) > len(shown) or not found:
        rest = f"And {count(len(found) - len(shown), 'more window')}" if found else "No window"
        say(f"{rest} before {format_time(last)}.")
    return None


@app.command()
def remove(context: typer.Context, window: Annotated[int, number("ID")]) -> None:
    """Remove a rule, and every window that comes from it."""
    with changing(context) as home, home.write() as tx:
        if tx.find(schema.windows, id=window) is None:
            raise BadInput(f"there is no window {window}; `edge-agent window list` shows them")
        tx.delete(schema.windows, id=window)
        home.log(tx, "window", f"removed window {window}")
    say(f"Removed window {window}.")


def _radio(
    rate: str | None,
    round_trip: str | None,
    datagram: str | None,
    allowance: str | None,
    hub: str | None,
) -> dict[str, Any]:
    return {
        "rate_bps": None if rate is None else parse_rate(rate),
        "round_trip": None if round_trip is None else parse_duration(round_trip),
        "datagram_bytes": None if datagram is None else parse_size(datagram),
        "byte_allowance": None if allowance is None else parse_size(allowance),
        "hub": hub,
    }


def _store(context: typer.Context, wanted: Sequence[tuple[Rule, Radio]]) -> None:
    with changing(context) as home, home.write() as tx:
        added, (rule, radio) = windows.add(tx, wanted), wanted[0]
        outdated = windows.drop_outdated(tx, rule, radio) if isinstance(rule, Passes) else []
        if len(wanted) == len(added) == 1:
            outcome = f"added window {added[0]}: {rule.describe()}, {_describe(radio)}"
        else:
            outcome = f"added {count(len(added), 'window')}"
        outcome += "".join(f", in place of window {source}" for source in outdated)
        if added:
            home.log(tx, "window", outcome)
    known = len(wanted) - len(added)
    say(
        f"A{outcome[1:]}"
        + (f"; {known} {'was' if known == 1 else 'were'} there already." if known else ".")
    )
    _say_next(context)


def _say_next(context: typer.Context) -> None:
    with looking(context) as outlook:
        window = outlook.next_window
    say(
        f"Next window: {describe_window(window, outlook.now)}."
        if window
        else "No window opens in the next month."
    )


def _describe(radio: Radio) -> str:
    extras = [
        radio.byte_allowance is not None and f"up to {format_size(radio.byte_allowance)}",
        radio.hub,
    ]
    return ", ".join([format_rate(radio.rate_bps), *(extra for extra in extras if extra)])
