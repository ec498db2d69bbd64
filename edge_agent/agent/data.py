"""Adding and removing blocks: the ledger's verdict, and the files that go with it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from edge_agent.agent import updates
from edge_agent.errors import BadInput
from edge_agent.node.home import Home, is_hub, require_agent
from edge_agent.node.locks import locked
from edge_agent.privacy import admission
from edge_agent.tiers import UNSTATED_TIER, Tier
from store import features, records, schema
from store.files import sync_folder


def add(
    home: Home,
    source: str,
    stated: Tier | None,
    form: Mapping[str, Any],
    hashes: Sequence[bytes],
    encoded: Callable[[Sequence[int]], Iterable[bytes]],
) -> dict[str, Any]:
    """`encoded` gives the bytes of the records at some indices into `hashes`."""
    with locked(home.paths.records):
        try:
            while (report := _try_adding(home, source, stated, form, hashes, encoded)) is None:
                pass
        finally:
            _erase_unclaimed_files(home)
    return report


def remove(home: Home, block_id: int) -> int:
    """Erase a block's records, and return how many there were. Hashes and charges stay."""
    with locked(home.paths.records):
        with home.write() as tx:
            require_agent(tx)
            block = tx.find(schema.blocks, id=block_id)
            if block and block.file:
                tx.update(schema.blocks, {"id": block_id}, file=None, vacated=[])
                home.log(tx, "data", f"removed block {block_id}, {block.records:,} records")
        # Even where the ledger has them removed, since a cut may have come before their erasure.
        erased = _erase_unclaimed_files(home)
    if block is None or not (block.file or erased):
        raise BadInput(f"there is no block {block_id}; `edge-agent data list` shows them")
    return int(block.records)


def finish_erasing(home: Home) -> None:
    """After a cut. A command that holds the lock does this itself."""
    with home.read() as tx:
        if is_hub(tx):
            return
    with suppress(BlockingIOError), locked(home.paths.records, wait=False):
        _erase_unclaimed_files(home)


def _try_adding(
    home: Home,
    source: str,
    stated: Tier | None,
    form: Mapping[str, Any],
    hashes: Sequence[bytes],
    encoded: Callable[[Sequence[int]], Iterable[bytes]],
) -> dict[str, Any] | None:
    """Files are written outside any transaction. None if a run spoiled the verdict meanwhile."""

    def write(indices: Sequence[int]) -> str:
        name = f"{home.random_bytes(8).hex()}.records"
        records.write_records(home.paths.records / name, encoded(indices), durable=home.durable)
        return name

    tier = stated or UNSTATED_TIER
    with home.read() as tx:
        verdict = admission.judge(tx, hashes, tier)
        old = {block_id: tx.get(schema.blocks, id=block_id) for block_id in verdict.vacated}
    if stated is None and (verdict.retiring or verdict.tightened):
        raise BadInput(
            f"some of these records were added before under a looser tier than {tier}, the "
            "default, and moving them up costs their budget for good; say which tier with --tier"
        )
    groups: list[tuple[int | None, Sequence[int], str | None]] = []
    groups += [(None, verdict.fresh, write(verdict.fresh))] if verdict.fresh else []
    groups += [(heir, indices, write(indices)) for heir, indices in verdict.returning.items()]
    groups += [(heir, indices, None) for heir, indices in verdict.retiring.items()]

    with home.write() as tx:
        if any(tx.get(schema.blocks, id=block_id) != block for block_id, block in old.items()):
            return None
        terms = admission.fresh_terms(home.settings(tx).privacy, tier)
        common = {"added_at": home.clock().wall, "source": source, "form": form}
        added, held = [], []
        for heir, indices, file in groups:
            chosen, heir_to = [hashes[index] for index in indices], old.get(heir or 0)
            block_id = admission.open_block(
                tx, chosen, terms, heir_to, file=file, retired=file is None, **common
            )
            block = tx.get(schema.blocks, id=block_id)
            if file is None:
                home.log(tx, "data", f"retired {block.records:,} records, now said to be {tier}")
                held += updates.hold_back(home, tx, heir or 0, f"it used records that are {tier}")
                continue
            home.log(tx, "data", f"added block {block_id}: {block.records:,} {block.tier} records")
            added.append(
                {"id": block_id, "records": block.records, "tier": block.tier, "runs": block.runs}
            )
        for block_id, positions in verdict.vacated.items():
            admission.vacate(tx, old[block_id], positions)
    return {
        "blocks": added,
        "added": sum(block["records"] for block in added),
        "held_updates": held,
        "duplicates": verdict.duplicates,
        "tightened": verdict.tightened,
        "retired": sum(map(len, verdict.retiring.values())),
    }


def _erase_unclaimed_files(home: Home) -> bool:
    """Removed and emptied blocks, their features, and whatever a crash left half added.

    Returns whether there were any.
    """
    with home.write() as tx:
        tx.update(schema.blocks, {"records": 0}, file=None, vacated=[])
        claimed = {block.file for block in tx.all(schema.blocks)}
    present = set(home.paths.records.iterdir())
    for path in present:
        if path.name not in claimed and path.suffix != features.SUFFIX:
            path.unlink(missing_ok=True)
    features.erase_orphans(home.paths.records)
    sync_folder(home.paths.records, durable=home.durable)
    return present != set(home.paths.records.iterdir())
