"""The store's failures."""


class StoreError(Exception):
    """The database cannot be used: it is missing, damaged, busy, full or too new."""


class DamagedError(StoreError):
    """Unlike a busy database or a full disk, this does not pass."""
