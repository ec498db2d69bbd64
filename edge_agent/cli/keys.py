"""Commands for a node's keys."""

import typer

from edge_agent.cli.shared import Json, changing, group, looking, print_json, print_table, say
lazy from edge_agent.node import keys
lazy from edge_agent.views import keys as view

app = group("See and rotate this node's keys.")


@app.command()
def show(context: typer.Context, as_json: Json = False) -> None:
    """The keys in use, those retired, and which peers have followed."""
    with looking(context) as outlook:
        fields = view.keys(outlook)
    if as_json:
        return print_json(fields)
    rows = [[fields["generation"], fields["fingerprint"], "in use"]]
    for key in fields["retired"]:
        state = "retired, and kept to decrypt" if key["kept"] else "erased"
        rows.append([key["generation"], key["fingerprint"], state])
    print_table(["generation", "fingerprint", "state"], rows)
    if fields["peers"]:
        print()
        print_table(
            ["peer", "generation", "fingerprint", "uses ours"],
            (
                [
                    peer["name"],
                    peer["generation"],
                    peer["fingerprint"],
                    "yes" if peer["has_followed"] else "not yet",
                ]
                for peer in fields["peers"]
            ),
        )
    return None


@app.command()
def rotate(context: typer.Context) -> None:
    """Replace the signing and encryption keys. The name, ledger and outbox stay."""
    with changing(context) as home:
        keys.rotate(home)
    say(f"This node's fingerprint is now {home.identity.public.fingerprint}.")
    say("Its peers follow at their next contact, by link or courier. `keys show` says who has.")
