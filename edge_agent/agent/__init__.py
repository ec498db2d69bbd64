"""The agent's role: hold records, train on them, and take in the hub's models."""
