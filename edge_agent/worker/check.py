"""Will this recipe, data and link work together? Finding out spends no budget."""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np

from edge_agent import rates
from edge_agent.agent import planner
from edge_agent.codec import uplink
from edge_agent.errors import BadInput
from edge_agent.hub.rounds import OLDEST_CYCLES
from edge_agent.learning import Stock
from edge_agent.node import versions, windows
from edge_agent.node.home import Home, is_hub
from edge_agent.privacy import ledger
from edge_agent.privacy.randomness import Randomness
from edge_agent.settings import Settings
from edge_agent.training.learner import RecipeLearner
from edge_agent.training.scaling import scaling_advice
from edge_agent.worker.recipes import SAMPLED_FOR_ADVICE
from scheduler.units import DAY, format_duration, format_size
from store import schema
from transport.link import airtime_bytes
lazy from edge_agent.secure import terms

Finding = tuple[str, bool | None, str]

_DAYS_AHEAD = 7
_RECORDS_TIMED = 256
_VALUES_SAMPLED = 200_000
_BUNDLE_BYTES = 200


def check(home: Home, learner: RecipeLearner) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    findings = [*_training(home, learner, figures), *_link(home, figures)]
    listed = [{"topic": topic, "ok": ok, "message": message} for topic, ok, message in findings]
    return {"ok": all(ok is not False for _, ok, _ in findings), "findings": listed, **figures}


def _training(home: Home, learner: RecipeLearner, figures: dict[str, Any]) -> Iterator[Finding]:
    with home.read() as tx:
        settings, parameters = home.settings(tx), versions.layout_of(tx).parameters
        measured = planner.run_seconds(tx, settings.training.steps)
        stocks = Stock.all_present(home.paths.records, tx)
        if holdout := tx.fact("holdout"):
            stocks.append(Stock.held_out(home.paths.records, holdout))
        hub = is_hub(tx)
    figures["parameters"] = parameters
    if not stocks:
        advice = "found the hub with --holdout" if hub else "add some with `edge-agent data add`"
        yield "recipe", False, f"It cannot be tried without records; {advice}."
        return
    try:
        route, clipper = learner.examine(stocks)
    except BadInput as fault:
        yield "recipe", False, f"It is not safe for private training: {fault}."
        return
    slow = f", which is slow ({clipper.reason})" if clipper.reason else ""
    yield (
        "recipe",
        True,
        f"Safe for private training: {parameters:,} parameters, {clipper.name}{slow}.",
    )
    if route.split:
        size = format_size(route.split.synthetic[0][0].nbytes)
        yield "features", True, f"Frozen features are computed once and kept, {size} a record."
    elif sum(each.numel() for each in learner.model.parameters()) > 2 * parameters:
        needs = "before any dropout or trained layer, after a prepare() that is not random"
        yield (
            "features",
            None,
            f"Frozen layers run in every step. To run once, they must come {needs}.",
        )

    feeder, first = learner.fit(stocks[0]), range(min(stocks[0].size, SAMPLED_FOR_ADVICE))
    if scaling := scaling_advice(learner.model, feeder, *feeder.form.read(stocks[0].path, first)):
        yield "data", None, scaling

    batch = settings.training.batch_size
    batch = batch if hub else min(batch, sum(stock.size for stock in stocks))
    inputs, targets = feeder.synthetic(min(batch, _RECORDS_TIMED))
    if route.split:
        inputs = route.split.backbone(inputs)
    clipper.expect(len(inputs))
    for _ in range(2):  # The first pass warms up.
        began = home.clock().uptime
        clipper.clipped_sum(inputs, targets, 1.0).cpu()
        clipped = home.clock().uptime
        Randomness().normal(parameters)
    step = (clipped - began) * batch / len(inputs) + home.clock().uptime - clipped
    figures["run_seconds"] = measured or step * settings.training.steps
    basis = "as measured" if measured else "not counting start-up and reading"
    basis += ", once the features are kept" * bool(route.split and not measured)
    run = "A run on the GPU" if inputs.is_cuda else "A run"
    yield "run", True, f"{run} takes about {format_duration(figures['run_seconds'])}, {basis}."


def _link(home: Home, figures: dict[str, Any]) -> Iterator[Finding]:
    orders = home.orders.read().orders
    end = orders.anchor.wall + _DAYS_AHEAD * DAY
    with home.read() as tx:
        settings, hub = home.settings(tx), is_hub(tx)
        runs = ledger.most_runs_left(tx, settings.privacy)
        known, smallest = windows.sources(tx), tx.fact("secure")
        has_courier = not known and tx.find(schema.inbox, carrier="courier")
    upcoming = windows.upcoming(known, orders.anchor.wall)
    coming = list(takewhile(lambda window: window.start < end, upcoming))
    gap = windows.usual_gap(known, orders.anchor.wall, _DAYS_AHEAD)
    size = figures["update_bytes"] = _update_bytes(settings, figures["parameters"], smallest)
    about = f"An update is up to about {format_size(size)}"
    between_runs = settings.training.min_interval
    if not coming:
        note = (
            ""
            if hub
            else f", and no window comes in {_DAYS_AHEAD} days: only a courier can take it"
        )
        yield "link", hub or (None if has_courier else False), f"{about}{note}."
    else:
        shares = [
            windows.USUAL_GOODPUT
            * windows.capacity(each, orders)
            / airtime_bytes(size, each.radio.rate_bps)
            for each in coming
        ]
        needed = figures["windows_per_update"] = len(shares) / sum(shares)
        if needed <= 1:
            yield "link", True, f"{about}, and takes {max(needed, 0.01):.0%} of a usual window."
        else:
            timely = needed <= OLDEST_CYCLES
            late = (
                ""
                if timely
                else f" The hub drops updates more than {OLDEST_CYCLES:.0f} cycles old."
            )
            yield "link", timely, f"{about}, and needs {math.ceil(needed)} windows.{late}"
        between_runs = max(between_runs, (gap or 0.0) * math.ceil(needed))
    if not hub:
        figures["runs_left"], figures["budget_days"] = runs, runs * between_runs / DAY
        lasting = (
            f", at least {format_duration(runs * between_runs)}" if runs and between_runs else ""
        )
        yield "budget", runs > 0, f"The records here have {runs} runs left{lasting}."


def _update_bytes(settings: Settings, parameters: int, smallest_cohort: int | None) -> int:
    """An update is mostly noise. The first is the largest, since its step is the finest."""
    if smallest_cohort:
        return terms.largest_upload_bytes(smallest_cohort, parameters) + _BUNDLE_BYTES
    count = min(parameters, _VALUES_SAMPLED)
    multiple = uplink.step_multiple(settings.codec.uplink_step, parameters, carried=0)
    noise = rates.planned_noise(settings, parameters)
    values = noise * np.random.default_rng(0).normal(size=count)
    payload = uplink.quantise(values.astype(np.float32), noise, multiple, math.inf).payload
    return len(payload) * parameters // count + _BUNDLE_BYTES
