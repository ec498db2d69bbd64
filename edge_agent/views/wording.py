"""Turning the clauses that views hold into sentences."""


def capitalised(clause: str) -> str:
    """Unlike `str.capitalize`, this leaves the names in it alone."""
    return clause[:1].upper() + clause[1:]
