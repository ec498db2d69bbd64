"""What agents and hubs share: the gate, the post and the daemon."""
