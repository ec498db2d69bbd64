"""Opening a run: choose its noise and rates, and pay for it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple

from edge_agent import rates
from edge_agent.node import versions
from edge_agent.node.home import Home
from edge_agent.privacy import ledger
from edge_agent.privacy.calibration import Calibration, Share, calibrate
from edge_agent.tiers import strictest_tier
from store import models, schema
from store.transaction import Row


def open_run(home: Home, blocks: Sequence[Row]) -> None:
    with home.read() as tx:
        settings, parameters = home.settings(tx), versions.layout_of(tx).parameters
        policy = tx.fact("policy")
    training, tier = settings.training, strictest_tier(block.tier for block in blocks)

    def terms(block: Row) -> tuple[int, float]:
        return ledger.order_of(block, settings.privacy), ledger.allowance(block, settings.privacy)

    sizes: Counter[tuple[int, float]] = Counter()
    for block in blocks:
        sizes[terms(block)] += block.records
    shares = [Share(records, *each) for each, records in sizes.items()]
    found = _calibrated(home, shares, max(training.batch_size, tier.smallest_batch), training.steps)
    chosen = dict(zip(sizes, zip(found.sample_rates, found.costs, strict=True), strict=True))
    charges = [ledger.Charge(block.id, *chosen[terms(block)]) for block in blocks]
    batch = sum(size * chosen[each][0] for each, size in sizes.items())

    with home.write() as tx:
        base = models.newest(tx).number
        run_id = tx.insert(
            schema.runs,
            state="running",
            started=home.clock(),
            tier=tier,
            records=sizes.total(),
            steps=training.steps,
            noise_multiplier=found.noise_multiplier,
            expected_batch=batch,
            clip_norm=training.clip_norm,
            learning_rate=rates.learning_rate(settings, parameters, found.noise_multiplier, batch),
            proximal_mu=training.proximal_mu,
        )
        ledger.charge(tx, home.settings(tx).privacy, run_id, charges)
        tx.update(schema.blocks, {"id": tuple(block.id for block in blocks)}, trained_on=base)
        models.point(tx, models.Slot.TRAINING, base)
        tx.set_fact("run_policy", policy)
        home.log(tx, "train", f"run {run_id} began on version {base}, {sizes.total():,} records")


def _calibrated(home: Home, shares: list[Share], batch: int, steps: int) -> Calibration:
    """Most runs are like the last, and reusing its answer saves importing Opacus."""
    question = [[list(astuple(share)) for share in shares], batch, steps]
    with home.read() as tx:
        asked, answer = tx.fact("calibration", [None, None])
    if asked == question:
        return Calibration(*answer)
    found = calibrate(shares, batch, steps)
    with home.write() as tx:
        tx.set_fact("calibration", [question, astuple(found)])
    return found
