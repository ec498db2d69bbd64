"""Commands for settings."""

from typing import Annotated

import typer

from edge_agent.cli.shared import Json, changing, group, home_of, print_json, print_table, say
lazy from edge_agent.node import demand
lazy from edge_agent.node.home import is_hub, is_relay
lazy from edge_agent.settings import FLEET_SECTIONS, HUB_SECTIONS, flatten, normalised
lazy from edge_agent.steering import change_setting

app = group("See and change settings.")

Key = Annotated[str, typer.Argument(help="Such as resources.threads.")]


@app.command()
def show(context: typer.Context, as_json: Json = False) -> None:
    """Every setting in force, and where it comes from."""
    home = home_of(context)
    with home.read() as tx:
        settings, granted = home.settings(tx), tx.fact("policy") is not None
        tree = settings.model_dump(mode="json", exclude=set() if is_hub(tx) else set(HUB_SECTIONS))
        if pinned := demand.granted(tx):
            tree["attestation"] = settings.attestation.over(pinned).model_dump(mode="json")
    tree["privacy"] = settings.for_fleet()["privacy"]
    if as_json:
        return print_json(tree)
    own = flatten(home.own_settings())

    def origin(key: str) -> str:
        from_fleet = granted and key.partition(".")[0] in FLEET_SECTIONS
        from_fleet = from_fleet or (pinned is not None and key.startswith("attestation."))
        return "set here" if key in own else "fleet" if from_fleet else "default"

    rows = (
        [key, origin(key), ", ".join(value) or None if isinstance(value, list) else value]
        for key, value in flatten(normalised(tree)).items()
    )
    return print_table(["key", "from", "value"], rows)


@app.command("set", context_settings={"ignore_unknown_options": True})
def set_value(context: typer.Context, key: Key, value: str) -> None:
    """Change one setting on this node."""
    _change(context, key, value)


@app.command()
def unset(context: typer.Context, key: Key) -> None:
    """Go back to the fleet's value, or the default."""
    _change(context, key, None)


def _change(context: typer.Context, key: str, value: str | None) -> None:
    with changing(context) as home:
        key = change_setting(home, key, value)
        with home.read() as tx:
            for_agents = is_hub(tx) and key.partition(".")[0] in (*FLEET_SECTIONS, "attestation")
            relay = is_relay(tx)
    say(f"{key} is unset." if value is None else f"{key} is now {value}.")
    if for_agents:
        pinned = key.startswith(("privacy.ceilings", "privacy.delta", "attestation."))
        say(f"Agents get it {'only in a new grant' if pinned else 'at their next contact'}.")
    if key == "link.hub" and relay:
        say("On a relay that is the address in its own grants; `join --hub` says where it calls.")
    if key == "link.listen" and home.paths.ring(peek=True):
        say("The daemon keeps its socket; restart it to listen there.")
