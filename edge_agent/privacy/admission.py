"""Letting records into the ledger, so that none ever gets a second budget.

| The record is                 | Added under its tier or a looser one | Under a stricter tier     |
|-------------------------------|--------------------------------------|---------------------------|
| new                           | starts a block                       | starts a block            |
| present and never trained on  | is skipped                           | moves to the new block    |
| removed and never trained on  | returns, under its old tier          | moves to the new block    |
| present and trained on        | is skipped                           | retires                   |
| removed and trained on        | returns, with its tier and charges   | retires                   |
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from edge_agent.privacy.budget import REPORTED_ORDERS, best_order
from edge_agent.settings import Privacy
from edge_agent.tiers import Tier
from store import records, schema
from store.transaction import Row, Transaction

# An answer takes several times the memory of its hash.
LOCATED_AT_ONCE = 100_000
_TERMS = ("tier", "epsilon_ceiling", "delta", "renyi_order")
_SPENDING = ("runs", "renyi_spent", "epsilon_spent", "trained_on")


@dataclass
class Verdict:
    """Indices into the offered hashes. Returning and retiring ones are grouped by old block."""

    fresh: list[int] = field(default_factory=list)
    returning: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    retiring: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    vacated: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    tightened: int = 0
    duplicates: int = 0


def judge(tx: Transaction, hashes: Sequence[bytes], tier: Tier) -> Verdict:
    distinct = _first_of_each(hashes)
    blocks = {block.id: block for block in tx.all(schema.blocks)}
    laxer = {block.id for block in blocks.values() if Tier(block.tier).rank < tier.rank}
    verdict = Verdict(duplicates=len(hashes) - len(distinct))
    for index, place in _with_places(tx, hashes, distinct):
        if place is None:
            verdict.fresh.append(index)
            continue
        block_id, position = place
        block = blocks[block_id]
        if block.retired or (block.file is not None and block_id not in laxer):
            verdict.duplicates += 1
            continue
        verdict.vacated[block_id].append(position)
        if block_id not in laxer:
            verdict.returning[block_id].append(index)
        elif block.runs:
            verdict.retiring[block_id].append(index)
        else:
            verdict.fresh.append(index)
            verdict.tightened += 1
    return verdict


def _first_of_each(hashes: Sequence[bytes]) -> list[int]:
    return sorted(dict(zip(reversed(hashes), reversed(range(len(hashes))), strict=True)).values())


def _with_places(
    tx: Transaction, hashes: Sequence[bytes], indices: Sequence[int]
) -> Iterator[tuple[int, tuple[int, int] | None]]:
    """With each index, the block and position in which its record is known, if it is."""
    for start in range(0, len(indices), LOCATED_AT_ONCE):
        some = indices[start : start + LOCATED_AT_ONCE]
        known = records.locate(tx, [hashes[index] for index in some])
        yield from ((index, known.get(hashes[index])) for index in some)


def fresh_terms(privacy: Privacy, tier: Tier) -> dict[str, Any]:
    ceiling = privacy.ceiling(tier)
    return {
        "tier": tier,
        "epsilon_ceiling": ceiling,
        "delta": privacy.delta,
        "renyi_order": best_order(ceiling, privacy.delta),
        "renyi_spent": [0.0] * len(REPORTED_ORDERS),
    }


def open_block(
    tx: Transaction,
    hashes: Sequence[bytes],
    terms: Mapping[str, Any],
    heir_to: Row | None = None,
    **columns: Any,
) -> int:
    """A block of these records, on `terms` or, for an heir, on those and the debts of another."""
    if heir_to is not None:
        terms = {name: getattr(heir_to, name) for name in (*_TERMS, *_SPENDING)}
    block_id = tx.insert(schema.blocks, records=len(hashes), vacated=[], **terms, **columns)
    records.remember(tx, block_id, hashes)
    for each in tx.all(schema.charges, block_id=heir_to.id) if heir_to else ():
        tx.insert(
            schema.charges, block_id=block_id, run_id=each.run_id, sample_rate=each.sample_rate
        )
    return block_id


def vacate(tx: Transaction, block: Row, positions: Sequence[int]) -> None:
    """These records have gone to another block, and are never again sampled from this one."""
    # A removed block has no file in which to skip positions.
    vacated = sorted([*block.vacated, *positions]) if block.file else []
    tx.update(
        schema.blocks, {"id": block.id}, records=block.records - len(positions), vacated=vacated
    )
