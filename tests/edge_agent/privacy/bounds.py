"""Lower bounds on ε, from the scores of records that were present and of ones that were absent.

An (ε, δ) mechanism lets no test find a record more often than e^ε times its false alarms, plus δ.
"""

import math

import numpy as np
from opacus.accountants.analysis.gdp import eps_from_mu
from scipy import stats

# The chance that one bound is above the truth. Each of its rates takes an equal share.
RISK = 1e-9
# In standard deviations of the noise that the ledger charged for, and fixed before any trial.
THRESHOLDS = np.geomspace(0.02, 8, 64)


def epsilon_at_least(present, absent, delta):
    """Whatever the distribution of the scores, so long as the trials are independent."""
    found, false_alarms = _rates(present, absent)
    return math.log(max(1.0, ((found - delta) / false_alarms).max()))


def gaussian_epsilon_at_least(present, absent, delta):
    """Far sharper, but a bound only if the scores are two Gaussians of one variance."""
    found, false_alarms = _rates(present, absent)
    distance = (stats.norm.ppf(found) - stats.norm.ppf(false_alarms)).max()
    # Two Gaussians that nearly coincide differ by less than δ, and have no ε to solve for.
    return eps_from_mu(mu=distance, delta=delta) if distance > 3 * delta else 0.0


def _rates(present, absent):
    """At each threshold, Clopper-Pearson limits: the fewest finds and the most false alarms."""
    risk = RISK / (2 * len(THRESHOLDS))
    finds, alarms = (
        len(scores) - np.searchsorted(np.sort(scores), THRESHOLDS) for scores in (present, absent)
    )
    quiet = len(absent) - alarms
    return _least_rate(finds, len(present), risk), 1 - _least_rate(quiet, len(absent), risk)


def _least_rate(successes, trials, risk):
    limits = stats.beta.ppf(risk, np.maximum(successes, 1), trials - successes + 1)
    return np.where(successes > 0, limits, 0.0)
