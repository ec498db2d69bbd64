"""Which role a home has."""

from edge_agent.agent.role import AgentRole
from edge_agent.hub.role import HubRole
from edge_agent.node.home import Home, is_hub, is_relay, is_secure
from edge_agent.node.role import Role
from edge_agent.relay.role import RelayRole
lazy from edge_agent.secure.hub import SecureHubRole
lazy from edge_agent.secure.member import MemberRole


def role_of(home: Home) -> Role:
    with home.read() as tx:
        if is_relay(tx):
            return RelayRole(home, tx.fact("hub_id"))
        if is_secure(tx):
            return SecureHubRole(home) if is_hub(tx) else MemberRole(home)
        return HubRole(home) if is_hub(tx) else AgentRole(home)
