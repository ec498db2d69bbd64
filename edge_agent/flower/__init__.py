"""A hub as one silo of a Flower federation. Only `client.py` needs the optional `flwr`."""
