"""Which role a home has."""

from edge_agent.agent.role import AgentRole
from edge_agent.hub.role import HubRole
from edge_agent.node.home import Home, is_hub
from edge_agent.node.role import Role


def role_of(home: Home) -> Role:
    with home.read() as tx:
        return HubRole(home) if is_hub(tx) else AgentRole(home)
