"""What every command needs."""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
lazy from rich.console import Console

from edge_agent.node.paths import Paths
from edge_agent.wording import count, short_time
lazy from edge_agent import launch
lazy from edge_agent.node.home import Home
lazy from edge_agent.views.outlook import Outlook

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Label = Annotated[str | None, typer.Option(metavar="COLUMN", help="A CSV file's label column.")]
_LARGEST_ID = 2**62


def number(metavar: str) -> Any:
    return typer.Argument(metavar=metavar, min=0, max=_LARGEST_ID, show_default=False)


def group(help_text: str) -> typer.Typer:
    return typer.Typer(help=help_text, no_args_is_help=True, rich_markup_mode=None)


def paths_of(context: typer.Context) -> Paths:
    return Paths(Path(context.find_root().params["home"]).expanduser().absolute())


def home_of(context: typer.Context) -> Home:
    return Home(paths_of(context).folder)


@contextmanager
def changing(context: typer.Context) -> Iterator[Home]:
    """A running daemon hears of the change at once."""
    home = home_of(context)
    try:
        yield home
    finally:
        home.paths.ring()


@contextmanager
def looking(context: typer.Context) -> Iterator[Outlook]:
    """Gather inside, and print after: a slow pager must not hold the store's lock."""
    home = home_of(context)
    with home.read() as tx:
        yield Outlook.of(home, tx)


def in_worker(context: typer.Context, doing: str, job: str, **arguments: Any) -> Any:
    console = Console(stderr=True)
    with changing(context) as home, console.status(doing) if console.is_terminal else nullcontext():
        return launch.in_worker(home, job, **arguments)


def print_json(value: Any) -> None:
    # NaN and Infinity are not JSON.
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def printable(value: object) -> str:
    """Text from a file or a peer must not steer the terminal."""
    text = "-" if value is None else str(value)
    return "".join(each if each.isprintable() else "?" for each in text)


def say(text: str, label: str = "", file: Any = None) -> None:
    """Wrapped for a person's terminal, and on one line for a script."""
    stream = file or sys.stdout
    line = label + printable(" ".join(text.splitlines()))
    if stream.isatty():
        line = textwrap.fill(
            # A command in backticks is kept on one line, to be read and typed as one.
            re.sub("`[^`]*`", lambda command: command[0].replace(" ", "\0"), line),
            shutil.get_terminal_size().columns - 1,
            subsequent_indent=" " * len(label),
            break_long_words=False,
            break_on_hyphens=False,
        ).replace("\0", " ")
    print(line, file=stream)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The last column takes what is left of the line, and wraps there."""
    cells = [
        [heading.upper() for heading in headings],
        *(list(map(printable, row)) for row in rows),
    ]
    widths = [max(len(row[column]) for row in cells) for column in range(len(headings) - 1)]
    for *first, last in cells:
        say(last, "".join(cell.ljust(width + 2) for cell, width in zip(first, widths, strict=True)))


def print_findings(findings: Iterable[dict[str, Any]]) -> None:
    for finding in findings:
        verdict = {True: "ok", False: "FAIL", None: "note"}[finding["ok"]]
        say(finding["message"], f"{verdict:<6}{finding['topic']:<10}")


def describe_relaying(relay: dict[str, Any]) -> str:
    text = f"{count(relay['updates_collected'], 'update')} collected"
    if relay["updates_collected"]:
        when = relay["next_sum"] and f"at {short_time(relay['next_sum'])}"
        held = relay["why_no_sum"] and f"later, since {relay['why_no_sum']}"
        text += f", to be summed {when or held or 'for the next uplink window or courier'}"
    return f"{text}; {relay['updates_awaiting_outcome']:,} summed and awaiting an outcome"


def is_relay(context: typer.Context) -> bool:
    with looking(context) as outlook:
        return outlook.is_relay
