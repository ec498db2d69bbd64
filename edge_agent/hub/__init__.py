"""The hub's role: enrol agents, aggregate their updates and publish versions."""
