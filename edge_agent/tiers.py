"""How sensitive a record is."""

import re
from collections.abc import Iterable
from enum import StrEnum


class Tier(StrEnum):
    UNCLASSIFIED = "unclassified"
    SECRET = "secret"
    TOP_SECRET = "top-secret"

    @property
    def rank(self) -> int:
        """Higher is stricter."""
        return _RANKS[self]

    @property
    def smallest_batch(self) -> int:
        return 128 if self == Tier.TOP_SECRET else 64


_RANKS = {tier: rank for rank, tier in enumerate(Tier)}
UNSTATED_TIER = Tier.TOP_SECRET
DEFAULT_CEILINGS = {Tier.UNCLASSIFIED: 8.0, Tier.SECRET: 3.0, Tier.TOP_SECRET: 1.0}


def strictest_tier(tiers: Iterable[str]) -> Tier:
    return max(map(Tier, tiers), key=lambda tier: tier.rank)


def parse_tier(text: str) -> Tier:
    for tier in Tier:
        if re.sub(r"[\s_-]", "", text.lower()) == tier.replace("-", ""):
            return tier
    raise ValueError(f"{text!r} is not a tier; choose from {', '.join(Tier)}")
