"""Commands that run for a while: the daemon, the demo and the simulator."""

import time
from pathlib import Path
from typing import Annotated
lazy import logging

import typer

from edge_agent.cli.shared import Json, group, home_of, print_json
from edge_agent.errors import BadInput
lazy from edge_agent import daemon
lazy from edge_agent.cli.simulation import print_report, run_scenario
lazy from edge_agent.demo.story import run_demo
lazy from edge_agent.hub.attested import Image

app = group("")


@app.command()
def run(
    context: typer.Context,
    attested: Annotated[
        bool, typer.Option("--attested", help="As a hub in an SEV-SNP or TDX guest.")
    ] = False,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --attested: the image's recipe.")
    ] = None,
    collateral: Annotated[
        Path | None, typer.Option(metavar="DIR", help="With --attested: unless HOME/collateral.")
    ] = None,
    tsm: Annotated[
        Path | None, typer.Option(metavar="DIR", help="With --attested: configfs-tsm's reports.")
    ] = None,
) -> None:
    """Run the daemon in the foreground, until SIGTERM or Ctrl-C."""
    if not attested and (recipe or collateral or tsm):
        raise BadInput("--recipe, --collateral and --tsm go with --attested")
    if recipe and not recipe.is_file():
        raise BadInput(f"there is no recipe {recipe}")
    logging.Formatter.converter = time.gmtime
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%SZ")
    logging.getLogger("edge_agent").setLevel(logging.INFO)
    daemon.run(home_of(context), Image(recipe, collateral, tsm) if attested else None)


@app.command()
def demo() -> None:
    """Watch a hub and three agents learn over a bad link."""
    run_demo()


@app.command()
def simulate(
    scenario: Annotated[Path, typer.Argument(help="A TOML file that describes the fleet.")],
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same run.")] = 0,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw it, as PNG, SVG or PDF.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Try a plan on a fleet, in virtual time."""
    report = run_scenario(scenario, seed, plot)
    print_json(report) if as_json else print_report(report)
