"""A node's own side of changing keys. A retired key can no longer sign, and may still decrypt."""

import os
from collections.abc import Callable
from dataclasses import replace

from transport.identity import Identity, Opener
from transport.lineage import Lineage


def rotated(identity: Identity, random_bytes: Callable[[int], bytes] = os.urandom) -> Identity:
    successor = Identity.generate(random_bytes)
    return replace(
        successor,
        history=Lineage.of(identity).succeeded(identity, successor.public).to_bytes(),
        retired_seeds=(identity.exchange_seed, *identity.retired_seeds),
    )


def openers(identity: Identity) -> dict[int, Opener]:
    """The exchange keys that are kept, by generation and newest first."""
    lineage = Lineage.of(identity)
    kept = {lineage.generation: identity.opener}
    for age, seed in enumerate(identity.retired_seeds, 1):
        kept[lineage.generation - age] = Opener(lineage.at(lineage.generation - age), seed)
    return kept


def erased_before(identity: Identity, generation: int) -> Identity:
    kept = max(0, Lineage.of(identity).generation - generation)
    return replace(identity, retired_seeds=identity.retired_seeds[:kept])
