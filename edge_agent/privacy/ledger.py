"""The privacy ledger: what each block may still spend, and the one place where it is charged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from edge_agent.errors import Refused
from edge_agent.privacy.budget import at_order, best_order, epsilon_of, renyi_budget
from edge_agent.settings import Privacy
from edge_agent.tiers import Tier
from store import schema
from store.transaction import Row, Transaction


@dataclass(frozen=True)
class Charge:
    block_id: int
    sample_rate: float
    cost: Sequence[float]


def order_of(block: Row, privacy: Privacy) -> int:
    """Fixed from the first charge on. Until then it follows a ceiling that was lowered."""
    return int(block.renyi_order) if block.runs else best_order(*_guarantee(block, privacy))


def total_budget(block: Row, privacy: Privacy) -> float:
    return renyi_budget(*_guarantee(block, privacy), order_of(block, privacy))


def _guarantee(block: Row, privacy: Privacy) -> tuple[float, float]:
    """Settings made stricter since the block was added bind it too."""
    epsilon = min(block.epsilon_ceiling, privacy.ceiling(Tier(block.tier)))
    return epsilon, min(block.delta, privacy.delta)


def allowance(block: Row, privacy: Privacy) -> float:
    """What one run may spend. The margin keeps rounding from taking away the last run."""
    return total_budget(block, privacy) / privacy.runs_per_record * (1 - 1e-9)


def runs_left(block: Row, privacy: Privacy) -> int:
    unspent = total_budget(block, privacy) - at_order(block.renyi_spent, block.renyi_order)
    if block.retired or block.file is None or not block.records or unspent <= 0:
        return 0
    affordable = math.floor(unspent / allowance(block, privacy))
    return max(0, min(affordable, privacy.runs_per_record - block.runs))


def live_blocks(tx: Transaction, privacy: Privacy) -> list[Row]:
    return [block for block in tx.all(schema.blocks, retired=False) if runs_left(block, privacy)]


def most_runs_left(tx: Transaction, privacy: Privacy) -> int:
    """How long this platform can go on training with the records that it has."""
    return max((runs_left(block, privacy) for block in tx.all(schema.blocks)), default=0)


def blocks_charged(tx: Transaction, run_id: int) -> tuple[int, ...]:
    return tuple(each.block_id for each in tx.all(schema.charges, run_id=run_id))


def charge(tx: Transaction, privacy: Privacy, run_id: int, charges: Sequence[Charge]) -> None:
    """Spend before the first step, for good. Refuses the whole run if any block can't afford it."""
    for each in charges:
        block = tx.get(schema.blocks, id=each.block_id)
        spent = [before + more for before, more in zip(block.renyi_spent, each.cost, strict=True)]
        order = order_of(block, privacy)
        if block.retired or not at_order(spent, order) <= total_budget(block, privacy):
            raise Refused(f"this run would take block {block.id} past its privacy ceiling")
        tx.insert(schema.charges, block_id=block.id, run_id=run_id, sample_rate=each.sample_rate)
        tx.update(
            schema.blocks,
            {"id": block.id},
            renyi_order=order,
            renyi_spent=spent,
            epsilon_spent=epsilon_of(spent, block.delta),
            runs=block.runs + 1,
        )


def allow_another_run(tx: Transaction, run_id: int, base_version: int) -> None:
    """A run's update came to nothing, so the planner may use its blocks on that version again."""
    trained = {"id": blocks_charged(tx, run_id), "trained_on": base_version}
    tx.update(schema.blocks, trained, trained_on=None)


def statement(tx: Transaction, privacy: Privacy) -> list[dict[str, Any]]:
    """Every block, with the history from which anyone can recompute its ε."""
    runs = {run.id: run for run in tx.all(schema.runs)}
    return [
        {
            "id": block.id,
            "records": block.records,
            "tier": block.tier,
            "state": state_of(block, privacy),
            "delta": block.delta,
            "epsilon_ceiling": block.epsilon_ceiling,
            "epsilon_spent": block.epsilon_spent,
            "renyi_order": block.renyi_order,
            "runs_left": runs_left(block, privacy),
            "runs": [
                {
                    "sample_rate": each.sample_rate,
                    "noise_multiplier": runs[each.run_id].noise_multiplier,
                    "steps": runs[each.run_id].steps,
                }
                for each in tx.all(schema.charges, block_id=block.id)
            ],
        }
        for block in tx.all(schema.blocks)
        if block.records
    ]


def state_of(block: Row, privacy: Privacy) -> str:
    if runs_left(block, privacy):
        return "live"
    return "removed" if block.file is None and not block.retired else "retired"
