"""Trying a new model on this platform's own records before it is used. The verdict stays here."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from edge_agent.agent import deployment
from edge_agent.errors import Refused
from edge_agent.learning import Learner, Scores, Stock
from edge_agent.node import versions
from edge_agent.node.home import Home, require_agent, require_fleet
from store import models, schema
from store.models import Slot
from store.transaction import Row

TRIAL_RECORDS = 512
_STANDARD_ERRORS = 2


def try_newest(
    home: Home, make_learner: Callable[[], Learner], *, ordered: bool = False, force: bool = False
) -> int:
    """Judge the global model, and deploy it if it passes and is wanted. Returns the one deployed.

    It is measured against the better of the deployed and the last good model, so a slow decline
    fails as a sudden one does. `force` overrides a poor score, but never a broken model.
    """
    with home.read() as tx:
        require_agent(tx)
        require_fleet(tx)
        newest, tolerance = models.newest(tx), home.settings(tx).deploy.tolerance
        deployed, last_good = (models.version_in(tx, s) for s in (Slot.DEPLOYED, Slot.LAST_GOOD))
        stocks = Stock.all_present(home.paths.records, tx)
    assert deployed is not None
    learner = make_learner()

    def score(version: Row) -> Scores:
        with home.read() as tx:
            weights = versions.load(tx, version).weights()
        return learner.score(weights, stocks, TRIAL_RECORDS)

    def reference(version: Row | None) -> Scores | None:
        """One that has been damaged on disk is no standard, and must not block its successor."""
        with suppress(versions.Damaged):
            return score(version) if version else None
        return None

    new, present, fallback = score(newest), reference(deployed), reference(last_good)
    # With no allowance for chance, or many small declines would add up unnoticed.
    present_is_good = present is not None and (fallback is None or present.mean >= fallback.mean)
    best = max(filter(None, (present, fallback)), key=lambda each: each.mean, default=new)
    broken = not new.finite_weights or bool(
        (np.isfinite(best.losses) & ~np.isfinite(new.losses)).any()
    )
    passed = not broken and not _falls_short(new, best, tolerance)
    note = "its outputs are not finite" if broken else _comparison(new, best)

    with home.write() as tx:
        if tx.find(schema.versions, number=newest.number, digest=newest.digest):
            tx.update(schema.versions, {"number": newest.number}, passed_trial=passed, note=note)
            if not passed and newest.passed_trial is None:
                home.log(tx, "deploy", f"version {newest.number} failed its trial: {note}")
            acceptable = passed or (force and not broken)
            if acceptable and (ordered or deployment.is_automatic(home, tx)):
                tx.set_fact("deploy_held", None)
                good = present_is_good and bool(deployed.passed_trial)
                deployment.deploy(home, tx, newest.number, outgoing_is_good=good)
        number = models.numbers(tx)[Slot.DEPLOYED]
    deployment.publish(home)
    if ordered and number != newest.number:
        advice = "" if broken else "; add --force to deploy it anyway"
        raise Refused(f"version {newest.number} failed its trial: {note}{advice}")
    return number


def _falls_short(new: Scores, reference: Scores, tolerance: float) -> bool:
    """By more than the tolerance, and by more than chance would explain."""
    usable = np.isfinite(new.scores) & np.isfinite(reference.scores)
    if usable.sum() < 2:
        return False
    gains, known = new.scores[usable] - reference.scores[usable], reference.scores[usable]
    scale = 1.0 if new.measure == "accuracy" else max(abs(known.mean()), known.std())
    chance = _STANDARD_ERRORS * gains.std() / math.sqrt(len(gains))
    return bool(gains.mean() + chance < -tolerance * scale)


def _comparison(new: Scores, best: Scores) -> str:
    if not len(new.scores):
        return "no records to try it on"
    sign = -1 if new.measure == "loss" else 1
    return f"{new.measure} {sign * new.mean:,.3f} here; best before, {sign * best.mean:,.3f}"
