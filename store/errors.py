"""The store's one failure."""


class StoreError(Exception):
    """The database cannot be used: it is missing, damaged, busy, full or too new."""
