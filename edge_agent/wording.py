"""Small turns of phrase, for whatever a person will read."""


def capitalised(clause: str) -> str:
    """Unlike `str.capitalize`, this leaves the names in it alone."""
    return clause[:1].upper() + clause[1:]


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def short_time(iso_text: str | None) -> str | None:
    """2027-01-02T02:00:00Z as 2027-01-02 02:00Z."""
    return iso_text and f"{iso_text[:10]} {iso_text[11:16]}Z"
