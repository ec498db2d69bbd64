"""The `edge-agent` command."""

import atexit
import gc
import io
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated
lazy from importlib import metadata

import typer
import typer.core

from edge_agent.cli.shared import say
from edge_agent.faults import as_failure

# Each module holds one group of commands, or some that stand alone.
_LOOSE = ("seeing", "agent", "running")
_GROUPS = (
    "emcon",
    "clock",
    "window",
    "outbox",
    "data",
    "model",
    "courier",
    "config",
    "keys",
    "hub",
)

import_module("edge_agent.cli.fleet")  # It adds its commands to the `hub` group.
typer.core.HAS_RICH = False  # Or the Typer that Flower needs prints "\[required]" in plain help.
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name in (*_LOOSE, *_GROUPS):
    app.add_typer(
        import_module(f"edge_agent.cli.{_name}").app, name=_name if _name in _GROUPS else None
    )


def _print_version(asked: bool) -> None:
    if asked:
        print(f"edge-agent {metadata.version('edge-agent')}")
        raise typer.Exit


@app.callback()
def root(
    home: Annotated[
        Path, typer.Option(envvar="EDGE_AGENT_HOME", metavar="DIR", help="This node's folder.")
    ] = Path("~/.edge-agent"),
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Private federated learning over links that are thin, scheduled and sometimes forbidden.

    Exit status: 0 done, 1 failed, 2 bad usage or input, 3 refused by policy.
    """


def main() -> None:
    # Most of a short command's time is imports, which make many objects and no garbage.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Any installed package may offer one, and some report over the network, past the gate.
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        app(prog_name="edge-agent")
    except BrokenPipeError:
        os._exit(1)
    except Exception as error:
        if (failure := as_failure(error)) is None:
            raise
        say(str(failure), "edge-agent: ", sys.stderr)
        sys.exit(failure.exit_status)
