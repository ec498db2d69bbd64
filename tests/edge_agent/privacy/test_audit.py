"""An empirical audit: what the hub can tell about a record must stay within its ceiling."""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from edge_agent.settings import Codec, Privacy, Training
from edge_agent.tiers import Tier
from edge_agent.training.clipping.clipper import ONE_AT_A_TIME, ONE_PASS
from tests.edge_agent.privacy import bounds, sabotage
from tests.edge_agent.privacy.canaries import CHAIN, FEATURES, Audit, Plan

FULL = Plan()
POISSON = Plan(runs=4, steps=8, sampled=1 / 4)
MIXED = replace(POISSON, tiers=tuple(Tier))
RESUMED = Plan(steps=4, interrupted=True)
STEERED = Plan(steered=True)
USUAL = Plan(
    runs=Privacy().runs_per_record,
    steps=Training().steps,
    sampled=1 / 64,
    uplink_step=Codec().uplink_step,
)
PATHS = [Plan(path=path, canaries=2**14) for path in (CHAIN, ONE_PASS, FEATURES)]
SLOW_PATH = Plan(path=ONE_AT_A_TIME, canaries=2**10, runs=1, steps=1)


class Finding(NamedTuple):
    tier: str
    trials: int
    ceiling: float
    bound: float
    gaussian: float

    @property
    def caught_by(self):
        if self.bound > self.ceiling:
            return "bound"
        return "gaussian" if self.gaussian > self.ceiling else None


def findings(audit, lives=1, fault=None):
    with fault or nullcontext():
        trials = audit.trials(lives)
    return [
        Finding(
            tier,
            len(present) + len(absent),
            ceiling,
            bounds.epsilon_at_least(present, absent, delta),
            bounds.gaussian_epsilon_at_least(present, absent, delta),
        )
        for tier, (present, absent, ceiling, delta) in trials.items()
    ]


def at(tier, plan):
    return replace(plan, tiers=(tier,))


def test_the_bounds_come_just_under_a_known_epsilon():
    generator, count = np.random.default_rng(0), 10**6
    truthful = math.exp(2) / (1 + math.exp(2))  # randomised response, at ε = 2
    answers = [generator.random(count) < chance for chance in (truthful, 1 - truthful)]
    assert 1.95 < bounds.epsilon_at_least(*answers, 1e-5) < 2
    scores = [generator.normal(mean, 1, count) for mean in (1, 0)]  # ε = 4.377
    assert 4.2 < bounds.gaussian_epsilon_at_least(*scores, 1e-5) < 4.377


@pytest.mark.parametrize(
    ("plan", "lives"),
    [
        # To show an ε of 8 takes 76,000 absent canaries, even if none raises an alarm.
        *(pytest.param(at(tier, FULL), 3, id=tier) for tier in Tier),
        pytest.param(replace(MIXED, runs=2), 1, id="mixed tiers, sampled"),
        pytest.param(replace(RESUMED, canaries=2**14), 1, id="resumed"),
        *(pytest.param(replace(plan, runs=1), 1, id=plan.path) for plan in (*PATHS, SLOW_PATH)),
    ],
)
def test_the_audit_passes_and_fails_without_noise(tmp_path, plan, lives):
    audit = Audit(tmp_path, plan)
    assert [each for each in findings(audit, lives) if each.caught_by] == []
    assert findings(audit, lives, sabotage.noise_times(0))[-1].caught_by == "bound"


def test_the_audit_catches_other_faults(tmp_path):
    audit = Audit(tmp_path, STEERED)
    assert findings(audit)[0].caught_by is None
    for fault in (
        sabotage.noise_times(1 / 4),
        sabotage.no_clipping(),
        sabotage.one_key_for_every_run(),
    ):
        assert findings(audit, 1, fault)[0].caught_by == "bound"
    assert findings(audit, 1, sabotage.noise_times(1 / 2))[0].caught_by


def tabulated(folder, name, plan, lives, fault=None):
    found = findings(Audit(folder, plan), lives, fault)
    for each in found:
        figures = f"{each.trials:,} | {each.ceiling:g} | {each.bound:.2f} | {each.gaussian:.2f}"
        print(f"| {name} | {each.tier} | {figures} | {each.caught_by or ''} |", flush=True)
    return found


HEADING = "| Case | Tier | Trials | Ceiling | Bound | Gaussian estimate | Caught by |"


@pytest.mark.long
def test_the_full_audit_stays_under_every_ceiling(tmp_path_factory):
    cases = [
        *(("Full batch", at(tier, FULL), 128) for tier in Tier),
        *(("Poisson, 1 in 4", at(tier, POISSON), 32) for tier in Tier),
        ("Three tiers in each run", MIXED, 24),
        ("Interrupted at every step", RESUMED, 16),
        ("Steered by the hub", STEERED, 16),
        *(("Default runs, steps and codec", at(tier, USUAL), 4) for tier in Tier),
        *((f"Path: {plan.path}", plan, 16) for plan in PATHS),
        (f"Path: {SLOW_PATH.path}", SLOW_PATH, 32),
    ]
    print(HEADING)
    found = [each for case in cases for each in tabulated(tmp_path_factory.mktemp("audit"), *case)]
    assert [each for each in found if each.caught_by] == []
    assert all(each.gaussian > 0 for each in found), "an audit that sees nothing shows nothing"


@pytest.mark.long
def test_the_full_audit_catches_a_broken_mechanism(tmp_path_factory):
    surely = [
        *(("No noise", at(tier, FULL), 4, sabotage.noise_times(0)) for tier in Tier),
        *(("Noise × 1/4", at(tier, FULL), 8, sabotage.noise_times(1 / 4)) for tier in Tier),
        ("No clipping", FULL, 4, sabotage.no_clipping()),
        ("The same noise in each run", STEERED, 4, sabotage.one_key_for_every_run()),
        ("Charged for 1 in 4, and all used", POISSON, 2, sabotage.no_sampling()),
    ]
    if_gaussian = [
        *(("Noise × 1/2", at(tier, FULL), 64, sabotage.noise_times(1 / 2)) for tier in Tier),
        ("Noise × 0.8", FULL, 32, sabotage.noise_times(0.8)),
        ("A resumed run repeats its steps", RESUMED, 16, sabotage.steps_forgotten()),
    ]
    print(HEADING)
    verdicts = [
        tabulated(tmp_path_factory.mktemp("audit"), *case)[0].caught_by
        for case in (*surely, *if_gaussian)
    ]
    assert verdicts[: len(surely)] == ["bound"] * len(surely)
    assert None not in verdicts
    # The ledger's Rényi bound leaves about this much slack, so no audit could object.
    tabulated(
        tmp_path_factory.mktemp("audit"), "Noise × 0.95", FULL, 32, sabotage.noise_times(0.95)
    )
