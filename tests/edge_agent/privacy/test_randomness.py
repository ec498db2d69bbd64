import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch
from scipy import stats

from edge_agent.privacy import ziggurat
from edge_agent.privacy.randomness import Randomness

KEY = bytes(range(32))


def test_a_key_repeats_its_stream_and_no_key_never_does():
    assert torch.equal(Randomness(KEY).normal(100), Randomness(KEY).normal(100))
    assert not torch.equal(Randomness().normal(100), Randomness().normal(100))


def test_one_generator_never_repeats_itself():
    randomness = Randomness(KEY)
    assert not np.intersect1d(randomness.normal(100), randomness.normal(100)).size


@pytest.mark.parametrize("key", [b"", bytes(16), bytes(33)])
def test_a_key_of_the_wrong_length_is_refused(key):
    with pytest.raises(ValueError, match="32 bytes"):
        Randomness(key)


@pytest.mark.parametrize("count", [0, 1, 2, 7, 131_073, 300_003])
def test_normal_gives_as_many_float32_values_as_asked(count):
    values = Randomness(KEY).normal(count)
    assert values.shape == (count,)
    assert values.dtype == torch.float32
    assert values.isfinite().all()


def test_normal_is_standard_normal_into_the_tails():
    values = Randomness(KEY).normal(4_000_000).double().numpy()
    assert values.std() == pytest.approx(1, abs=0.002)
    assert stats.kstest(values[:500_000], "norm").pvalue > 0.001
    for limit in (2, 3, 4):
        beyond = int((np.abs(values) > limit).sum())
        assert stats.binomtest(beyond, len(values), 2 * stats.norm.sf(limit)).pvalue > 0.001


@pytest.mark.parametrize("deviation", [1e-30, 0.3, 1e30])
def test_the_deviation_scales_every_value(deviation):
    standard, scaled = Randomness(KEY).normal(50_000), Randomness(KEY).normal(50_000, deviation)
    assert torch.allclose(scaled.double() / deviation, standard.double(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("distance", [1, 2, 4, 1 << 16])
def test_values_are_independent_of_their_neighbours(distance):
    values = Randomness(KEY).normal(200_000).numpy()
    first, second = values[:-distance], values[distance:]
    assert stats.pearsonr(first, second).pvalue > 0.001
    assert stats.pearsonr(first**2, second**2).pvalue > 0.001


def test_each_rectangle_holds_exactly_its_slots_share_of_the_normal_curve():
    widths = ziggurat.widths()
    areas = widths * np.diff(stats.halfnorm.pdf(widths), prepend=0)
    assert areas * ziggurat.SLOTS == pytest.approx(1, abs=1e-10)
    assert 0 < ziggurat.SLOTS - len(widths) < 8


def test_the_other_values_fill_exactly_what_the_rectangles_leave():
    widths = ziggurat.widths()
    values = Randomness(KEY)._beside_the_rectangles(1_000_000)
    assert stats.binomtest(int((values > 0).sum()), len(values)).pvalue > 0.001
    corners = np.append(0, widths[::-1])
    covered = np.append(0, np.cumsum(np.diff(corners) * stats.halfnorm.pdf(corners[1:])))

    def share_below(x):
        left = stats.halfnorm.cdf(x) - np.interp(x, corners, covered)
        return left * ziggurat.SLOTS / (ziggurat.SLOTS - len(widths))

    assert stats.kstest(np.abs(values), share_below).pvalue > 0.001
    tail = np.abs(values)[np.abs(values) > widths[0]]
    assert stats.kstest(tail, stats.truncnorm(widths[0], np.inf).cdf).pvalue > 0.001


@pytest.mark.parametrize("value", [5, 9, 12])
def test_far_in_the_tail_a_value_is_kept_as_often_as_the_normal_curve_says(value):
    start = ziggurat.widths()[0]
    across, chance = np.exp(-start * (value - start)), np.exp(-((value - start) ** 2) / 2)
    assert min(across, chance) > 2.0**-56  # the uniforms are still fine there
    tries = np.full(2, 2.0**-65), np.full(2, across), chance * np.array([0.999, 1.001])
    assert ziggurat.beside_the_rectangles(*tries) == pytest.approx([value])


def test_the_extreme_uniforms_give_finite_noise():
    tries = np.array(list(product([2.0**-65, 1.0], repeat=3))).T
    values = ziggurat.beside_the_rectangles(*tries)
    assert len(values)
    assert np.isfinite(values).all()


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.97])
def test_every_subset_is_as_likely_as_independent_choices_make_it(rate):
    randomness, trials = Randomness(KEY), 10_000
    chosen = np.zeros((trials, 12), dtype=bool)
    for row in chosen:
        row[randomness.poisson_sample(12, rate)] = True
    events = [(chosen[:, i], rate) for i in range(12)]
    events += [(chosen[:, i] & chosen[:, i + 1], rate**2) for i in range(11)]
    events += [(chosen.sum(1) == size, stats.binom.pmf(size, 12, rate)) for size in range(13)]
    for happened, chance in events:
        assert stats.binomtest(int(happened.sum()), trials, chance).pvalue > 1e-4


def test_a_sample_of_a_trillion_records_is_small_sorted_and_even():
    chosen = Randomness(KEY).poisson_sample(10**12, 1e-8)
    assert chosen.dtype == np.int64
    assert abs(len(chosen) - 10_000) < 400
    assert (np.diff(chosen) > 0).all()
    assert stats.kstest(chosen / 10**12, "uniform").pvalue > 0.001


def test_the_edges_of_sampling():
    randomness = Randomness(KEY)
    assert randomness.poisson_sample(5, 1.0).tolist() == [0, 1, 2, 3, 4]
    for count, rate in ((5, 0.0), (0, 0.5), (0, 1.0), (5, 1e-300), (5, 1e-15)):
        assert randomness.poisson_sample(count, rate).tolist() == []


@pytest.mark.parametrize(("count", "rate"), [(-1, 0.5), (5, -0.1), (5, 1.1), (5, float("nan"))])
def test_an_impossible_sample_is_refused(count, rate):
    with pytest.raises(ValueError, match="cannot sample"):
        Randomness(KEY).poisson_sample(count, rate)


def test_sampling_does_not_load_torch():
    script = (
        "import sys; from edge_agent.privacy.randomness import Randomness;"
        "Randomness().poisson_sample(9, 0.5); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
