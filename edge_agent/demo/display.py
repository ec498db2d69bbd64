"""What the demo shows, read from each node's home as `status` would read it."""

from rich.console import Group
from rich.table import Table

from edge_agent.demo.cast import Agent, Cast
from edge_agent.views.outlook import Outlook
from edge_agent.views.status import status
from scheduler.units import format_size
from store import schema


def screen(cast: Cast, seconds: float, version: int, accuracy: float) -> Group:
    table = Table("agent", "radio", "outbox", "model", "ε of 8", "on the air", box=None)
    table.columns[1].min_width = 16
    for agent in cast.agents:
        table.add_row(*_row(agent))
    bar = "█" * round(30 * accuracy)
    headline = f" {seconds:3.0f}s  version {version}  accuracy {accuracy:4.0%} [green]{bar}"
    return Group("", table, "", headline)


def _row(agent: Agent) -> list[str]:
    home = agent.process.home
    with home.read() as tx:
        outlook = Outlook.of(home, tx)
        fields, window = status(outlook), outlook.next_window
        epsilon = max(block.epsilon_spent for block in tx.all(schema.blocks))
    if agent.process.pid is None:
        radio = "[red]killed"
    elif fields["emcon"] == "silent":
        radio = "[yellow]silent"
    elif window and window.start > outlook.now:
        radio = f"[dim]window in {window.start - outlook.now:.1f}s"
    else:
        radio = "[green]window open"
    waiting = fields["outbox"]
    queued = format_size(waiting["bytes"]) if waiting["count"] else "empty"
    deployed = f"v{fields['models']['deployed']}"
    return [agent.name, radio, queued, deployed, f"{epsilon:.1f}", format_size(agent.radio.bytes)]
