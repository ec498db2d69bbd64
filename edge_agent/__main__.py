"""`python -m edge_agent` is the `edge-agent` command."""

from edge_agent.cli.main import main

main()
